"""What an operator sets: TLS, CORS, a root path, metrics, the log, and defaults for replies."""

import json
import shutil
import ssl
import subprocess

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from jaxllm.cli import main
from tests.support.servers import KEY, SMALL, run_serve_command, wait_until

pytestmark = pytest.mark.slow

CHAT = {"messages": [{"role": "user", "content": "hi"}]}
ORIGIN = "https://app.example"


@pytest.fixture
def serve(tiny_folder):
    return lambda *flags: lambda use: run_serve_command([str(tiny_folder), *SMALL, *flags], use)


def test_behind_a_proxy_with_a_browser_and_prometheus(serve, caplog):
    flags = ["--api-key", KEY, "--root-path", "/llm/", "--allowed-origins", json.dumps([ORIGIN])]
    flags += ["--metrics-without-key", "--disable-access-log-for-endpoints", "/health,/metrics"]

    @serve(*flags)
    def _(server):
        anyone = httpx2.Client(base_url=server.url, trust_env=False)
        for root in ("", "/llm"):  # a proxy may take it off or leave it on
            paths = ("/health", "/metrics", "/ping", "/load")
            assert [anyone.get(root + x).status_code for x in paths] == [200, 200, 200, 401]
            assert server.http.get(f"{root}/v1/models").is_success
            assert anyone.post(f"{root}/v1/messages").json()["type"] == "error"
        assert server.http.get("/openapi.json").json()["servers"] == [{"url": "/llm"}]

        asking = {"Access-Control-Request-Method": "POST"}
        asking["Access-Control-Request-Headers"] = "authorization"
        for origin, status in ((ORIGIN, 200), ("https://other.example", 400)):
            preflight = anyone.options("/v1/responses", headers=asking | {"Origin": origin})
            assert preflight.status_code == status
        refusal = anyone.get("/load", headers={"Origin": ORIGIN})
        assert refusal.headers["Access-Control-Allow-Origin"] == ORIGIN

        body = CHAT | {"max_tokens": 1}
        reply = server.http.post("/v1/chat/completions", json=body, headers={"X-Request-Id": "a-1"})
        assert (reply.headers["X-Request-Id"], reply.json()["id"]) == ("a-1", "chatcmpl-a-1")
        odd = server.http.get("/a%0AERROR%20%22b?key=k", headers={"X-Request-Id": "a] ERROR"})
        assert len(odd.headers["X-Request-Id"]) == 32

        def counts():
            families = text_string_to_metric_families(anyone.get("/metrics").text)
            samples = (x for f in families for x in f.samples if x.name == "http_requests_total")
            keys = ("handler", "method", "status", "code")
            return {tuple(x.labels[key] for key in keys): x.value for x in samples}

        expected = {
            ("/v1/chat/completions", "POST", "2xx", "200"): 1,
            ("/v1/models", "GET", "2xx", "200"): 2,
            ("none", "GET", "4xx", "401"): 3,
            ("none", "GET", "4xx", "404"): 1,
        }
        wait_until(lambda: expected.items() <= counts().items(), 20)
        assert server.metric("request_max_num_generation_tokens_count") == 1

    lines = [x.message for x in caplog.records if x.name == "jaxllm.access"]
    assert not [line for line in lines if "/health" in line or "/metrics" in line]
    assert any(x.startswith('127.0.0.1 "GET /a%0AERROR%20%22b" 404 ') for x in lines)


def test_defaults_for_templates_sampling_and_replies(serve, caplog):
    flags = ["--chat-template", "{{ a }}{{ b }}{{ tools | length if tools }}"]
    flags += ["--default-chat-template-kwargs", '{"a": "x", "b": "y"}', "--enable-log-requests"]
    flags += ["--override-generation-config", '{"max_new_tokens": 2, "temperature": 0}']
    flags += ["--enable-force-include-usage", "--return-tokens-as-token-ids"]
    flags += ["--exclude-tools-when-tool-choice-none", "--disable-uvicorn-access-log"]

    @serve(*flags)
    def _(server):
        options = {
            "tools": [{"type": "function", "function": {"name": "f"}}],
            "tool_choice": "none",
        }
        options |= {"logprobs": True, "extra_body": {"chat_template_kwargs": {"b": "z"}}}
        first, *_, last = server.client.chat.completions.create(
            model="", **CHAT, **options, stream=True
        )
        assert first.choices[0].logprobs.content[0].token.startswith("token_id:")
        assert last.usage.completion_tokens == 2
        foreign = server.http.get("/version", headers={"Origin": ORIGIN})
        assert "Access-Control-Allow-Origin" not in foreign.headers

    assert any(message.endswith("prompt 'xz'") for message in caplog.messages)
    assert not [x for x in caplog.records if x.name == "jaxllm.access"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_with_a_clients_certificate(serve, tmp_path):
    certificate, key = str(tmp_path / "certificate.pem"), str(tmp_path / "key.pem")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True)
    flags = ["--ssl-certfile", certificate, "--ssl-keyfile", key]

    @serve(*flags, "--ssl-ca-certs", certificate, "--ssl-cert-reqs", "2")
    def _(server):
        url = server.url.replace("http", "https") + "/v1/messages"
        body, context = (
            CHAT | {"max_tokens": 2, "stream": True},
            ssl.create_default_context(cafile=certificate),
        )
        with pytest.raises(httpx2.TransportError):
            httpx2.post(url, json=body, verify=context, trust_env=False)
        context.load_cert_chain(certificate, key)
        assert "message_stop" in httpx2.post(url, json=body, verify=context, trust_env=False).text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ssl-keyfile key.pem", "TLS needs --ssl-certfile"),
        ("--ssl-certfile nowhere.pem", "--ssl-certfile nowhere.pem: [Errno 2]"),
        (f"--ssl-certfile {__file__}", "cannot set up TLS"),
    ],
    ids=["alone", "missing", "no-certificate"],
)
def test_bad_tls_is_refused_before_anything_loads(flags, message, capsys):
    assert main(["serve", "./nowhere", *flags.split(" ", 1)]) == 1
    assert message in capsys.readouterr().err
