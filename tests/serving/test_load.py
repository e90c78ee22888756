"""The server under load: its queue, its turns, its limits and its memory."""

import gc
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from local_server import LONG, as_list, post, wait_until
from support import close, topic_rows

from bertie.formats.tables.records import Record
from bertie.inference.predictor import Predictor
from bertie.model.tokenizer import Tokenizer


@pytest.fixture
def held(monkeypatch):
    """Holds the worker until `release` is set, notes its rounds, and fails on the text 'secret'."""
    run = Predictor.outputs

    def running_when_released(self, batch):
        running_when_released.rounds.append(len(batch.lengths))
        assert running_when_released.release.wait(20)
        text = "secret"
        if self.tokenizer.ids([text])[0] in (s.ids[1:-1].tolist() for s in batch.sequences()):
            raise RuntimeError(text)
        return run(self, batch)

    running_when_released.rounds, running_when_released.release = [], threading.Event()
    monkeypatch.setattr(Predictor, "outputs", running_when_released)
    return running_when_released


def send_while_held(pool, client, held, texts):
    replies = [pool.submit(client.post, "/predict", json={"inputs": texts[0]})]
    wait_until(lambda: held.rounds)
    replies += [pool.submit(client.post, "/predict", json={"inputs": text}) for text in texts[1:]]
    wait_until(lambda: f"bertie_queue_inputs {len(texts) - 1}.0" in client.get("/metrics").text)
    return replies


def test_waiting_requests_share_a_batch_and_a_full_queue_refuses_at_once(classifier, serve, held):
    client, texts = serve(classifier.path, max_queue=8), [row["text"] for row in topic_rows(9)]
    with ThreadPoolExecutor(9) as pool:
        replies = send_while_held(pool, client, held, texts)
        refused = client.post("/predict", json={"inputs": "one too many"})
        held.release.set()
    assert (refused.status_code, refused.json()["error_type"]) == (429, "Overloaded")
    assert held.rounds == [1, 8]
    assert close(
        [reply.result().json() for reply in replies], list(map(as_list, classifier.predict(texts)))
    )


def test_a_failure_spares_other_requests_and_keeps_the_text_out_of_the_log(
    classifier, serve, held, capsys
):
    client = serve(classifier.path)
    with ThreadPoolExecutor(4) as pool:
        replies = send_while_held(pool, client, held, ["van", "crash", "secret", "refund"])
        held.release.set()
    assert [reply.result().status_code for reply in replies] == [200, 200, 424, 200]
    log = capsys.readouterr().err
    assert "RuntimeError" in log
    assert "secret" not in log


def test_a_short_request_takes_its_turn_within_a_large_one(classifier, serve, held):
    client = serve(classifier.path, token_budget=1024, long_text="cut")
    with ThreadPoolExecutor(2) as pool:
        large = pool.submit(post, client, "/predict", inputs=[[LONG]] * 40)
        wait_until(lambda: held.rounds)
        short = pool.submit(post, client, "/predict", inputs="my van")
        wait_until(lambda: "bertie_queue_inputs 1.0" in client.get("/metrics").text)
        held.release.set()
    assert held.rounds[:2] == [2, 1]  # the second holds the short text alone
    assert sum(held.rounds) == 41
    assert close(short.result(), as_list(classifier.predict("my van")))
    assert close(large.result(), [as_list(classifier.predict(LONG, long_text="cut"))] * 40)


@pytest.mark.parametrize(
    ("sent", "reply"),
    [
        (b"", b""),
        (b"POST /predict HTTP/1.1\r\nHost", b""),
        (b"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{", b"HTTP/1.1 408"),
    ],
)
def test_a_client_that_stalls_is_timed_out(sent, reply, classifier, serve):
    client = serve(classifier.path, request_timeout=0.2)
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=10) as stalled:
        stalled.sendall(sent)
        assert stalled.recv(12) == reply


@pytest.mark.parametrize("words", [600, 6000])
def test_a_refused_request_is_freed_without_the_collector(words, classifier, serve):
    client, text = serve(classifier.path, max_request_tokens=500), "kept " * words
    gc.disable()
    try:
        for _ in range(5):
            assert client.post("/predict", json={"inputs": text}).status_code == 413
        kept = [each for each in gc.get_objects() if type(each) is Record and each.text == text]
    finally:
        gc.enable()
    assert len(kept) <= 1  # the last may still be in hand


def test_tokenize_and_explain_keep_to_the_limit_on_tokens(classifier, serve):
    client = serve(classifier.path, max_request_tokens=700)
    assert client.post("/tokenize", json={"inputs": LONG}).status_code == 413
    assert client.post("/predict", json={"inputs": LONG, "explain": True}).status_code == 413


def test_a_short_request_passes_many_long_ones(classifier, serve, held):
    client = serve(classifier.path, token_budget=1024, long_text="cut")
    with ThreadPoolExecutor(7) as pool:
        for _ in range(6):
            pool.submit(post, client, "/predict", inputs=[[LONG]] * 6)
        wait_until(lambda: "bertie_queue_inputs 30.0" in client.get("/metrics").text)
        pool.submit(post, client, "/predict", inputs="my van")
        wait_until(lambda: "bertie_queue_inputs 31.0" in client.get("/metrics").text)
        held.release.set()
    assert held.rounds == [2, 1, *[2] * 17]


def test_the_work_of_a_client_that_has_left_is_dropped(classifier, serve, held):
    client = serve(classifier.path, token_budget=1024, long_text="cut")
    with pytest.raises(httpx.ReadTimeout):
        client.post("/predict", json={"inputs": [[LONG]] * 40}, timeout=httpx.Timeout(5, read=0.5))
    wait_until(lambda: 'status="499"' in client.get("/metrics").text)
    held.release.set()
    wait_until(lambda: "bertie_tokens_total 1024" in client.get("/metrics").text or not held.rounds)
    assert post(client, "/predict", inputs="my van")
    assert sum(held.rounds) <= 3


@pytest.mark.parametrize("task", ["classify", "tag"])
def test_too_many_tokens_are_refused_before_they_are_made(task, trained, serve, monkeypatch):
    client, read, encoded = serve(trained(task).path), [], Tokenizer._encoded
    monkeypatch.setattr(Tokenizer, "pieces", None)
    monkeypatch.setattr(
        Tokenizer, "_encoded", lambda self, texts: read.extend(texts) or encoded(self, texts)
    )
    for route in ("/predict", "/tokenize"):
        assert client.post(route, json={"inputs": "." * 1_900_000}).status_code == 413
    assert sum(map(len, read)) < 400_000


@pytest.mark.parametrize(("requests", "is_released"), [(1, False), (6, True)])
def test_memory_is_given_back_after_a_burst_of_middling_requests(
    requests, is_released, classifier, serve, held, monkeypatch
):
    client, released = serve(classifier.path, long_text="cut"), threading.Event()
    monkeypatch.setattr("bertie.serving.service.release_freed_memory", released.set)
    with ThreadPoolExecutor(requests) as pool:
        send_while_held(pool, client, held, [LONG * 20] * requests)
        held.release.set()
    assert released.wait(20 if is_released else 1.5) == is_released
