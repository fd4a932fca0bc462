"""`tilewright serve`: answers OpenAI's completion routes with one model."""

from __future__ import annotations

import argparse
import contextlib
import socket
import sys
from typing import Any

from tilewright.cli.generate import add_engine_options, engine_for, positive, require
from tilewright.errors import Error


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("serve", help="serve a model through OpenAI's API")
    add_engine_options(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s, this machine only")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 takes a free one")
    parser.add_argument("--api-key", metavar="KEY", help="clients must send it, except to /health")
    parser.add_argument(
        "--max-queue", type=positive, default=1024, help="requests at a time; default: %(default)s"
    )
    parser.add_argument("--max-body-bytes", type=positive, default=2 << 20, help="default: %(default)s")


def run(args: argparse.Namespace) -> int:
    require("starlette", "uvicorn", "pydantic")
    if args.api_key == "" or not args.host:
        raise Error("--api-key and --host may not be empty")
    family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
    try:  # before the model loads, which takes longer
        listener = socket.create_server((args.host, args.port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise Error(f"cannot listen on {args.host}:{args.port}: {error}") from None
    with listener, contextlib.suppress(KeyboardInterrupt):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        engine = engine_for(args)
        import uvicorn

        from tilewright.serving.http.app import make_app

        app = make_app(engine, args.model, args.api_key, args.max_queue, args.max_body_bytes)
        host = f"[{args.host}]" if family == socket.AF_INET6 else args.host
        print(
            f"Serving {args.model} at http://{host}:{listener.getsockname()[1]}/v1",
            file=sys.stderr,
            flush=True,
        )
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5)
        uvicorn.Server(config).run([listener])
    return 0
