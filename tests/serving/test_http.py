import asyncio
import http.client
import json
import socket
import threading
import time

import pytest

from tilewright.cli import main
from tilewright.serving.requests import Request

openai, uvicorn = pytest.importorskip("openai"), pytest.importorskip("uvicorn")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /v1/completions
ASKED = {"model": "tiny", "temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def port(talker):
    from tilewright.serving.http.app import make_app

    server = uvicorn.Server(uvicorn.Config(make_app(talker[0], "tiny", "key", 220, 4096), log_level="error"))
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        yield listener.getsockname()[1]
        server.should_exit = True
        thread.join()


def connect(port, kind=openai.OpenAI, key="key"):
    return kind(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0)


def test_completions_and_chat(talker, port):
    engine, client, messages = talker[0], connect(port), [{"role": "user", "content": "hi"}]
    assert [model.id for model in client.models.list()] == ["tiny"]
    answer = client.completions.create(prompt=["one", "two"], logprobs=2, echo=False, **ASKED)
    assert [choice.text for choice in answer.choices] == engine.generate(["one", "two"], 12)
    assert (answer.usage.total_tokens, len(answer.choices[1].logprobs.token_logprobs)) == (30, 12)
    wanted = "".join(engine.tokenizer.decode_stream(engine.generate([engine.tokenizer.chat("hi")], 12)[0]))
    (choice,) = client.chat.completions.create(
        messages=messages, logprobs=True, top_logprobs=2, **ASKED
    ).choices
    assert (choice.message.content, choice.finish_reason, len(choice.logprobs.content[0].top_logprobs)) == (
        wanted,
        "length",
        2,
    )
    *chunks, last = client.chat.completions.create(
        messages=messages, stream=True, stream_options={"include_usage": True}, **ASKED
    )
    assert (
        "".join(chunk.choices[0].delta.content for chunk in chunks) == wanted
        and last.usage.completion_tokens == 12
    )


@pytest.mark.parametrize("stream", [False, True])
def test_tools(talker, port, stream, monkeypatch):
    tokenizer, append, prompts = talker[0].tokenizer, Request.append, []
    tools, messages = [{"type": "function", "function": {"name": "f"}}], [{"role": "user", "content": "hi"}]

    def ask(reply, **options):
        def say(request, _):
            prompts.append(tokenizer.decode(request.tokens[: request.prompt_length]))
            append(request, [*tokenizer.encode(reply), tokenizer.end_token][len(request.output)])

        monkeypatch.setattr(Request, "append", say)
        asked = {"model": "tiny", "messages": messages, "tools": tools, "stream": stream} | options
        answer = connect(port).chat.completions.create(**asked)
        (choice,) = (next(answer) if stream else answer).choices
        return choice.delta if stream else choice.message, choice.finish_reason

    message, reason = ask('So.\n<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>')
    (call,) = message.tool_calls
    assert (message.content, reason, str(tools) in prompts[-1]) == ("So.", "tool_calls", True)
    assert (call.function.name, call.function.arguments) == ("f", '{"x": 1}')
    for reply in ("<tool_call>{oops</tool_call>", "<tool_call>1</tool_call>", "No."):
        text, reason = ask(reply)
        assert (text.content, text.tool_calls, reason) == (reply, None, "stop")
    ask("", messages=[message.model_dump() | {"content": None}], tool_choice="none")
    assert "'arguments': {'x': 1}" in prompts[-1] and str(tools) not in prompts[-1]
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        ask("", tool_choice="required")
    with pytest.raises(openai.BadRequestError, match="no place for them"):
        ask("", extra_body={"chat_template_kwargs": {"mood": "deaf"}})


@pytest.mark.parametrize(
    ("changes", "status", "cause"),
    [
        ({"logit_bias": {"1": 1}}, 400, "logit_bias"),
        ({"temperature": -1}, 400, "temperature"),
        ({"top_p": "all"}, 400, "top_p"),
        ({"prompt": [[1], [999]]}, 400, "999"),
        ({"max_tokens": 999}, 400, "too long"),
        ({"model": "other"}, 404, "other"),
        ({"prompt": "x" * 5000}, 413, "4096 bytes"),
    ],
)
def test_refusals(port, changes, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as raised:
        connect(port).completions.create(**ASKED | {"prompt": "x"} | changes)
    assert raised.value.status_code == status


def test_only_the_health_check_needs_no_key(port):
    with pytest.raises(openai.AuthenticationError):
        connect(port, key="other").models.list()
    for path, status in (("/health", 200), ("/v1/models", 401), ("/elsewhere", 401)):
        (connection := http.client.HTTPConnection("127.0.0.1", port)).request("GET", path)
        assert connection.getresponse().status == status
        connection.close()


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_a_client_that_leaves(talker, port, stream, monkeypatch):
    engine, submit, requests = talker[0], talker[0].submit, []
    monkeypatch.setattr(
        engine, "submit", lambda *args, **options: requests.append(submit(*args, **options)) or requests[-1]
    )
    body = ASKED | {"prompt": "x", "n": 128, "max_tokens": 250, "stream": stream}
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", json.dumps(body), {"Authorization": "Bearer key"})
    while len(requests) < 128:
        time.sleep(0.01)
    with pytest.raises(openai.RateLimitError):
        connect(port).completions.create(**body)
    connection.close()
    while not all(request.finish_reason for request in requests):
        time.sleep(0.01)
    assert requests[-1].finish_reason == "cancelled" and engine.available_pages == 60


def test_many_clients_get_what_they_would_alone(talker, port):
    prompts = [f"{k} is the number" if k % 7 else "" for k in range(200)]

    async def crowd():
        async with connect(port, openai.AsyncOpenAI) as client:
            return await asyncio.gather(
                *(client.completions.create(prompt=p, **ASKED) for p in prompts), return_exceptions=True
            )

    for prompt, answer in zip(prompts, asyncio.run(crowd())):
        assert (
            answer.choices[0].text == talker[0].generate([prompt], 12)[0]
            if prompt
            else answer.status_code == 400
        )


def test_a_port_that_is_taken(port, capsys):
    assert main(["serve", "any", "--port", str(port)]) == 2 and "cannot listen" in capsys.readouterr().err
