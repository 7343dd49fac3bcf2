"""Names for the kinds of value that the pass handles. Only mypy imports the private ones."""

from collections.abc import Callable, Mapping, Sequence
from traceback import FrameSummary
from typing import TYPE_CHECKING, TypeAlias

import torch

Number: TypeAlias = bool | int | float
Symbolic: TypeAlias = torch.SymFloat | torch.SymInt | torch.SymBool
Function: TypeAlias = Callable[..., object]
Args: TypeAlias = Sequence[object]
Kwargs: TypeAlias = Mapping[str, object]
Stack: TypeAlias = list[FrameSummary] | str | None  # a node holds the text of one

if TYPE_CHECKING:
    from sympy import Symbol as Symbol
    from torch._dynamo.output_graph import OutputGraph as OutputGraph
    from torch._dynamo.output_graph import SubgraphTracer as SubgraphTracer
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Frame
    from torch._dynamo.variables.builder import VariableBuilder as VariableBuilder
    from torch._guards import Source as Source
    from torch._ops import OpOverload as OpOverload
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch.fx.experimental.sym_node import SymNode as SymNode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv as ShapeEnv
else:
    Symbol = OutputGraph = SubgraphTracer = Frame = VariableBuilder = Source = object
    OpOverload = FakeTensorMode = SymNode = ShapeEnv = object
