"""`tilewright generate`: answers prompts with a model. Under torchrun the ranks share the model."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import io
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.errors import Error

_INTERRUPTED = 130


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("generate", help="generate text with a Llama, Qwen or Gemma model")
    add_engine_options(parser)
    parser.add_argument("prompts", metavar="PROMPT", nargs="+", help="several run as one batch")
    parser.add_argument("-n", "--max-new-tokens", type=positive, default=128, help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    parser.add_argument("--system", help="a system message for the chat template")


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, or a folder of safetensors")
    parser.add_argument("--device", help="cpu or cuda; default: a GPU if there is one")
    parser.add_argument("--dtype", default="auto", help="float32, bfloat16 or float16; default: the model's")
    parser.add_argument("--num-pages", type=positive, help="the size of the KV pool, in pages of 16 tokens")
    parser.add_argument("--quantize", choices=("int8", "int4"), help="round the weights as they are loaded")
    parser.add_argument("--kv-dtype", choices=("float8",), help="default: as --dtype")


def require(*modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise Error(f"{', '.join(missing)} not installed: run pip install '.[serve]' in tilewright's folder")


def engine_for(args: argparse.Namespace, **options: Any) -> Any:
    options |= {name: getattr(args, name) for name in ("num_pages", "quantize", "kv_dtype")}
    return load_engine(args.model, args.device, args.dtype, **options)


def load_engine(model: str, device: str | None, dtype: str, **options: Any) -> Any:
    require("torch", "transformers", "safetensors", "tokenizers", "jinja2")
    import torch

    from tilewright.serving import Engine

    if device == "cuda" or (device is None and torch.cuda.is_available()):
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    return Engine.from_pretrained(model, device or "cpu", dtype, **options)


def answer(
    engine: Any, prompts: Sequence[str], raw: bool = False, system: str | None = None, **sampling: Any
) -> int:
    """Streams the first answer, and each later one as soon as its turn comes. Returns the number refused."""
    tokenizer, requests, began = engine.tokenizer, {}, time.perf_counter()
    chats = not raw and (tokenizer.chat_template is not None or system is not None)
    lead = [] if system is None else [{"role": "system", "content": system}]
    for k, text in enumerate(prompts, 1):
        try:
            prompt = tokenizer.chat([*lead, {"role": "user", "content": text}]) if chats and text else text
            requests[k] = engine.submit(prompt, **sampling)
        except Error as error:
            if len(prompts) == 1:
                raise
            print(f"tilewright generate: prompt {k}: {error}", file=sys.stderr)

    for k, request in requests.items():
        if len(prompts) > 1:
            print(f"[{k}] {prompts[k - 1]}")
        context = () if chats else request.tokens[: request.prompt_length]
        for piece in tokenizer.decode_stream(engine.follow(request), context):
            print(piece, end="", flush=True)
        print("\n" if len(prompts) > 1 else "", flush=True)
    tokens, seconds = sum(len(request.output) for request in requests.values()), time.perf_counter() - began
    print(
        f"{tokens} tokens in {seconds:.2f} s ({tokens / seconds:.0f} tokens/s) on {engine.device}, "
        f"{str(engine.dtype).removeprefix('torch.')}. Matmuls: {engine.matmuls}.",
        file=sys.stderr,
    )
    return len(prompts) - len(requests)


@contextlib.contextmanager
def _as_rank() -> Iterator[None]:
    """Only the first rank prints the answers."""
    with contextlib.ExitStack() as stack:
        if os.environ["RANK"] != "0":
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield
    sys.modules["torch"].distributed.destroy_process_group()


def run(args: argparse.Namespace) -> int:
    if args.raw and args.system is not None:
        raise Error("--system needs the chat template, which --raw leaves out")
    shared = "TORCHELASTIC_RUN_ID" in os.environ
    sampling = {name: getattr(args, name) for name in ("max_new_tokens", "temperature", "top_p", "seed")}
    try:
        engine = engine_for(args, tensor_parallel=shared)
        with _as_rank() if shared else contextlib.nullcontext():
            return 2 if answer(engine, args.prompts, args.raw, args.system, **sampling) else 0
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
