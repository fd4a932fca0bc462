"""The engine under traffic, with SmolLM2-135M-Instruct: a known prefix, a long prompt beside a stream, and HTTP."""

from __future__ import annotations

import asyncio
import socket
import statistics
import threading
import time
from collections.abc import Iterator

from benchmarks import generation
from benchmarks.cpu_serving import MODEL, VOCAB_SIZE
from benchmarks.harness import Row
from tilewright.serving import Engine

CLIENTS, NEW = 16, 64


def _seconds(call) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def known_prefix(engine: Engine) -> Row:
    first, again = [], []
    for lead in range(3):
        prefix = [lead, *generation.random_prompts([999], VOCAB_SIZE)[0]]
        for times, question in ((first, [5] * 8), (again, [6] * 8)):
            times.append(_seconds(lambda prompt=prefix + question: engine.generate([prompt], 1)))
    seconds = {"first": statistics.median(first), "again": statistics.median(again)}
    return Row(
        "a known prefix of 1,000",
        "of the first time",
        seconds["again"] / seconds["first"],
        at_most=0.1,
        seconds=seconds,
    )


def gap(engine: Engine) -> Row:
    gaps = []
    step = generation.decode_step_seconds(engine, [1] * 32, 32)
    for lead in range(3):
        stream = engine.submit([1] * 32, 500, stop_tokens=())
        engine.step()
        long, steps = engine.submit([10 + lead, *generation.random_prompts([1499], VOCAB_SIZE)[0]], 1), []
        while not long.finish_reason:
            steps.append(_seconds(engine.step))
        engine.cancel(stream)
        gaps.append(max(steps))
    seconds = {"step": step, "longest gap": statistics.median(gaps)}
    return Row(
        "beside a prompt of 1,500", "x a step", seconds["longest gap"] / step, at_most=15, seconds=seconds
    )


def through_http(engine: Engine) -> Row:
    import openai
    import uvicorn

    from tilewright.serving.http.app import make_app

    prompts, engine.stop_tokens = generation.random_prompts([15] * CLIENTS, VOCAB_SIZE), frozenset()
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(make_app(engine, MODEL, None, 64, 1 << 20), log_level="error"))
    (thread := threading.Thread(target=server.run, args=([listener],))).start()
    client = openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1", api_key="none")

    async def crowd() -> list[int]:
        asked = (
            client.completions.create(model=MODEL, prompt=p, max_tokens=NEW, temperature=0) for p in prompts
        )
        return [answer.usage.completion_tokens for answer in await asyncio.gather(*asked)]

    try:
        with asyncio.Runner() as runner:
            assert runner.run(crowd()) == [NEW] * CLIENTS
            contenders = {
                "HTTP": lambda: runner.run(crowd()),
                "engine": lambda: engine.generate(prompts, NEW),
            }
            seconds = generation.generation_times(contenders, 3)
    finally:
        server.should_exit = True
        thread.join()
    return Row(
        f"{CLIENTS} clients",
        "x the engine's tokens/s",
        seconds["engine"] / seconds["HTTP"],
        0.9,
        seconds=seconds,
    )


def run() -> Iterator[Row]:
    engine = Engine.from_pretrained(MODEL, dtype="auto")
    engine.warm_up()
    for measure in (known_prefix, gap, through_http):
        yield measure(engine)
