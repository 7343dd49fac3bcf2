"""The callback for transformers' `Trainer`, and for TRL's trainers."""

from typing import TYPE_CHECKING

from torch.nn import Module
from transformers import TrainerCallback, TrainingArguments
from transformers.training_args import ParallelMode

from float8_scalar.compat import stack
from float8_scalar.integrations.accelerate.preparing import check_accelerator
from float8_scalar.integrations.training import Conversion, Fuse, Weights, send_float8
from float8_scalar.nn.walk.layers import Filter
from float8_scalar.optim import AdamW
from float8_scalar.recipe import Recipe

if TYPE_CHECKING:
    from transformers import Trainer


class Float8Callback(TrainerCallback):
    """Converts a trainer's model, and its reference model if it has one. Pass it in `callbacks=`.

    Args:
        recipe: As in `convert`.
        filter: As in `convert`. With none, the output layer is left alone.
        weights: As in `convert`. "float8" implies `optimizer`.
        fuse: True also calls `f8.fuse`, and "compact" calls it with `compact=True`.
        loss: As in `f8.fuse`.
        optimizer: Train with `f8.optim.AdamW`, which gets the trainer's own settings.
        in_backward: As in that optimizer, which it implies.
        all_gather: Under FSDP2, send weights in float8.
        reduce_scatter: Under FSDP2, send gradients in float8.

    Raises:
        ValueError: From the trainer's constructor, for arguments that cannot work with these.

    Example:
        >>> from transformers import LlamaConfig, LlamaModel, Trainer, TrainingArguments
        >>> from float8_scalar.integrations.transformers import Float8Callback
        >>> sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=1)
        >>> model = LlamaModel(LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes))
        >>> trainer = Trainer(model, TrainingArguments("out"), callbacks=[Float8Callback()])
        >>> isinstance(model.layers[0].mlp.up_proj, f8.nn.Linear)
        True
    """

    def __init__(
        self,
        recipe: Recipe | str = "tensorwise",
        filter: Filter | None = None,
        *,
        weights: Weights = None,
        fuse: Fuse = False,
        loss: bool = False,
        optimizer: bool = False,
        in_backward: bool = False,
        all_gather: bool = False,
        reduce_scatter: bool = False,
    ) -> None:
        self._conversion = Conversion(recipe, filter, weights, fuse)
        self._loss, self._collectives = loss, (all_gather, reduce_scatter)
        self._optimizer, self._in_backward = optimizer or in_backward or bool(weights), in_backward
        self._trainer: Trainer | None = None

    def on_init_end(self, args: TrainingArguments, *_: object, **__: object) -> None:
        from transformers import Trainer  # which takes seconds to import

        # A callback is handed the model, and neither the optimizer's class nor the reference.
        owners = (frame.f_locals.get("self") for frame in stack.frames())
        self._trainer = trainer = next(each for each in owners if isinstance(each, Trainer))
        self._check(trainer, args)
        self._conversion.apply(trainer.model, self._loss)
        if trainer.accelerator.is_fsdp2:
            send_float8(trainer.model, *self._collectives)
        if self._optimizer:
            settings = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2)}
            settings |= {"eps": args.adam_epsilon, "in_backward": self._in_backward}
            trainer.optimizer_cls_and_kwargs = AdamW, settings
        # TRL makes its reference after this call, and may evaluate with no other event first.
        self._hook = trainer.model.register_forward_pre_hook(lambda m, _: self._follow(m))

    def on_train_begin(self, *_: object, **__: object) -> None:
        if self._trainer is None:
            raise ValueError("Float8Callback came too late; give it to the trainer in callbacks=")
        self._follow(self._trainer.model)

    def _follow(self, model: Module) -> None:
        assert self._trainer is not None
        if model is self._trainer.model:  # and not a copy of it
            self._hook.remove()
            if (reference := getattr(self._trainer, "ref_model", None)) is not None:
                self._conversion.apply_to_reference(reference, model)

    def _check(self, trainer: "Trainer", args: TrainingArguments) -> None:
        check_accelerator(trainer.accelerator, self._conversion.weights)
        is_ddp = args.parallel_mode == ParallelMode.DISTRIBUTED and not trainer.is_fsdp_enabled
        given = (frame.f_locals.get("ref_model") for frame in stack.frames())
        has_own = trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None
        refusals = {
            "model_init makes models that it never sees; call f8.convert there": trainer.model_init,
            "it would replace the trainer's optimizer; drop that, or call f8.convert yourself": (
                self._optimizer and (has_own or not args.optim.value.startswith("adamw_torch"))
            ),
            "Trainer saves float8 weights only from a model of transformers; drop weights": (
                self._conversion.weights
                and args.save_strategy != "no"
                and not hasattr(trainer.model, "save_pretrained")
            ),
            "precompute_ref_log_probs would run ref_model in high precision; drop one of them": (
                getattr(args, "precompute_ref_log_probs", False)
                and any(each is not None for each in given)
            ),
            "in_backward needs max_grad_norm=0 and gradient_accumulation_steps=1, with no fp16 "
            "and no DDP": self._in_backward
            and (args.max_grad_norm or args.gradient_accumulation_steps > 1 or args.fp16 or is_ddp),
        }
        for refusal in filter(refusals.get, refusals):
            raise ValueError(f"Float8Callback: {refusal}")
