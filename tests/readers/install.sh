#!/usr/bin/env bash
# install.sh PYTHON TARGET: vLLM's Python code, without its torch or its CUDA libraries, into TARGET.
set -eu
install() { "$1" -m pip install --quiet --no-compile --upgrade --target "$2" "${@:3}"; }
install "$1" "$2" --no-deps vllm==0.36.0 'llguidance<1.8' xgrammar==0.2.9 apache-tvm-ffi==0.1.11 \
  torchvision==0.28.0 mistral_common==1.13.1 pydantic-extra-types pycountry tiktoken
install "$1" "$2" cachetools blake3 py-cpuinfo pyzmq msgspec cloudpickle pybase64 cbor2 ijson einops \
  openai fastapi aiohttp prometheus_client meteorjson partial-json-parser jsonschema oss-harmony uvloop
