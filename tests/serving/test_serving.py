import json
import shutil
import socket

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from local_server import LONG, as_list, post, running
from support import TOPICS, as_sentence_model, close, edit_json, topic_rows
from task_data import ROWS

import bertie


@pytest.mark.parametrize("task", ROWS)
def test_every_task_answers_as_python_does(task, trained, serve):
    client, rows = serve(trained(task).path), ROWS[task](5)
    expected = trained(task).predict(rows)
    expected = list(map(as_list, expected)) if task == "classify" else expected
    assert close(post(client, "/predict", inputs=rows), expected)
    assert close(post(client, "/predict", inputs=rows[0]), expected[0])


def test_a_classifier_follows_the_shapes_of_text_embeddings_inference(classifier, serve):
    client, expected = (
        serve(classifier.path),
        list(map(as_list, classifier.predict(["van", "crash"]))),
    )
    assert close(post(client, "/predict", inputs="van"), expected[0])
    assert close(post(client, "/predict", inputs=[["van"], ["crash"]]), expected)
    raw = np.exp(
        [entry["score"] for entry in post(client, "/predict", inputs="van", raw_scores=True)]
    )
    assert close(raw / raw.sum(), [entry["score"] for entry in expected[0]])
    both = {"inputs": [["van"], [LONG]]}
    assert "x-bertie-truncated" not in client.post("/predict", json=both).headers
    cutting = serve(classifier.path, long_text="cut")
    assert cutting.post("/predict", json=both).headers["x-bertie-truncated"] == "1"
    assert client.get("/info").json()["model_type"]["classifier"]["id2label"]["0"] == "billing"
    assert client.get("/health").status_code == 200
    assert 'bertie_requests_total{route="/predict",status="200"} 4.0' in client.get("/metrics").text
    _, *words, last = post(client, "/tokenize", inputs="🚚 Oslo")[0]
    assert [(word["text"], word["start"], word["stop"]) for word in words] == [
        ("🚚", 0, 1),
        ("Oslo", 2, 6),
    ]
    assert last == {"id": 3, "text": "[SEP]", "special": True, "start": None, "stop": None}


def test_someone_elses_cross_encoder_reranks(trained, serve, tmp_path):
    folder = shutil.copytree(trained("regress").path, tmp_path / "theirs")
    edit_json(folder / "config.json", drop=["bertie", "problem_type"])
    client, texts = serve(folder), ["my invoice", "my parcel", "my crash"]
    values = [p["value"] for p in bertie.predict(folder, [("help", text) for text in texts])]
    ranks = post(client, "/rerank", query="help", texts=texts, raw_scores=True, return_text=True)
    assert close(ranks, [{"index": i, "score": values[i], "text": texts[i]} for i in (1, 2, 0)])
    (pair,) = post(client, "/predict", inputs=["help", texts[0]])
    assert pair["score"] == pytest.approx(1 / (1 + np.exp(-values[0])), abs=1e-5)


def test_embeddings_through_every_client(copy_of_pretrained, serve):
    folder, texts = as_sentence_model(copy_of_pretrained), ["my van", LONG]
    client, expected = serve(folder, api_key="key"), bertie.embed(folder, texts)
    address, client.headers = str(client.base_url), {"authorization": "Bearer key"}
    assert close(post(client, "/embed", inputs=texts), expected)
    assert close(
        post(client, "/embed", inputs=texts, normalize=False),
        bertie.embed(folder, texts, normalize=False),
    )
    embeddings = openai.OpenAI(base_url=address + "/v1", api_key="key").embeddings
    for options in ({}, {"encoding_format": "float"}):
        reply = embeddings.create(input=texts[:1], model="any", **options)
        assert close([row.embedding for row in reply.data], expected[:1])
        assert reply.usage.total_tokens == 4
    with pytest.raises(openai.BadRequestError, match="more than the model's 16 tokens"):
        embeddings.create(input=texts, model="any")
    with pytest.raises(openai.UnprocessableEntityError, match="at most 32"):
        embeddings.create(input="van", model="any", dimensions=99)
    hub = InferenceClient(address, token="key")
    assert close(hub.feature_extraction(texts[0]), expected[:1])
    assert (
        hub.fill_mask("my [MASK]")[0].token_str
        == bertie.predict(folder, "my [MASK]")["masks"][0][0]["token"]
    )
    assert post(client, "/predict", inputs=["we saw", "a van"]).keys() == {"is_next"}


def test_the_hubs_client_classifies_tags_and_answers(classifier, trained, serve):
    def hub(model):
        return InferenceClient(str(serve(model.path).base_url), token="unused")

    assert hub(classifier).text_classification("my parcel", top_k=1)[0].label == "delivery"
    (entity,) = hub(trained("tag")).token_classification("we saw oslo today")
    assert (entity.entity_group, entity.word, entity.start) == ("LOC", "oslo", 7)
    assert (
        hub(trained("qa")).question_answering("where", "we saw the my oslo is today").answer
        == "oslo"
    )


@pytest.mark.parametrize(
    ("route", "content", "status"),
    [
        ("/predict", b"{", 422),
        ("/predict", b"[" * 3000, 422),
        ("/predict", b"{}", 422),
        ("/predict", b'{"inputs": 7}', 422),
        ("/predict", b'{"inputs": ["a", "b"]}', 422),  # one pair, for a model of single texts
        ("/predict", b'{"inputs": ["a", "b", "c"]}', 422),
        ("/predict", b'{"inputs": {"text": ["a"]}}', 422),
        ("/predict", b'{"inputs": "a", "truncation_direction": "Left"}', 422),
        ("/predict", b'{"inputs": []}', 400),
        ("/predict", b'{"inputs": [["a"], ["b"], ["c"], ["d"]]}', 413),
        ("/predict", b'{"inputs": "%s", "truncate": false}' % (b"a " * 600), 413),
        ("/predict", b'{"inputs": [["%s"], ["%s"]]}' % (b"a " * 500, b"a " * 500), 413),
        ("/predict", b" " * 5000, 413),
        ("/predict", [b" " * 3000] * 2, 413),  # chunked
        ("/embed", b'{"inputs": "a"}', 424),
        ("/rerank", b'{"query": "a", "texts": ["b"]}', 424),
        ("/nothing", b"{}", 404),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_faulty_request_gets_its_status_in_one_shape(route, content, status, limited):
    response = limited.post(route, content=content, headers={"content-type": "application/json"})
    assert (response.status_code, response.json().keys()) == (status, {"error", "error_type"})


@pytest.fixture(scope="module")
def limited(classifier):
    with running(
        classifier.path, max_inputs=3, max_body_bytes=4000, max_request_tokens=900, long_text="cut"
    ) as client:
        yield client


def test_the_key_guards_everything_but_the_page_and_the_probes(classifier, serve):
    client = serve(classifier.path, api_key="key")
    for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "key"}):
        for route in ("/", "/predict", "/tokenize"):
            assert client.post(route, json={"inputs": "a"}, headers=headers).status_code == 401
    statuses = [client.get(route).status_code for route in ("/", "/health", "/metrics", "/info")]
    assert statuses == [200, 200, 401, 401]


def test_a_port_in_use_is_reported(classifier):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(bertie.InputError, match="port"),
    ):
        bertie.serve(classifier, port=taken.getsockname()[1])


@pytest.mark.browser
@pytest.mark.parametrize(
    ("task", "first", "second", "selector", "expected"),
    [
        ("classify", "my parcel", "", ".bar span", "delivery"),
        ("classify", "🚚 <b> parcel", "", "mark[style*='0.5)']", "parcel"),
        ("multilabel", "my parcel was to the", "", ".bar span", "✓ delivery"),
        ("tag", "🚚 <b> we saw oslo today", "", "mark >> nth=-1", "osloLOC"),
        ("qa", "where", "we saw the my oslo is today", "mark", "oslo"),
        ("choice", "help", "the\ninvoice", ".bar span", "invoice"),
        (None, "my [MASK]", "", ".bar span", None),
    ],
)
def test_the_page(task, first, second, selector, expected, browser, trained, pretrained, serve):
    folder = trained(task).path if task else pretrained
    expected = expected or bertie.predict(folder, first)["masks"][0][0]["token"]
    address, page, fetched = str(serve(folder, api_key="key").base_url), browser.new_page(), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(address)
    page.fill("#key", "key")
    page.press("#key", "Tab")
    page.fill("#first", first)
    if second:
        page.fill("#second", second)
    page.click("button")
    assert page.inner_text(f"#result >> {selector}") == expected
    assert page.locator("#result b").count() == 0
    assert all(url.startswith(address) for url in fetched)
    page.close()


def test_a_probe_is_served_with_its_scope_and_its_evidence(probe, serve):
    texts = ["my parcel was today", "we saw ada"]
    offline = probe.predict(texts)
    client = serve(probe.path, out_of_scope_below=offline[0]["in_scope"] - 0.01)
    reply = client.post("/predict", json={"inputs": [[text] for text in texts]})
    assert close(reply.json(), list(map(as_list, offline)))
    assert reply.headers["x-bertie-out-of-scope"] == "1"
    assert close(
        json.loads(f"[{reply.headers['x-bertie-in-scope']}]"), [row["in_scope"] for row in offline]
    )
    assert close(
        post(client, "/predict", inputs=texts[0], explain=True),
        probe.predict(texts[0], explain=True),
    )


def test_our_own_regression_model_reranks_by_its_raw_value(trained, serve):
    model, texts = trained("regress"), ["my invoice", "my van", "a crash"]
    ranks = post(serve(model.path), "/rerank", query="help", texts=texts)
    values = [row["value"] for row in model.predict([("help", text) for text in texts])]
    assert close(ranks, [{"index": n, "score": values[n]} for n in (1, 2, 0)])


def test_a_loaded_model_is_served_with_its_own_settings(classifier, monkeypatch):
    served = []
    monkeypatch.setattr("bertie.serving.app.create_app", served.append)
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    bertie.serve(bertie.load(classifier.path, int8=True, max_length=64), port=0, max_length=32)
    assert (served[0].options.int8, served[0].options.max_length) == (True, 32)


def test_the_hub_client_and_its_parameters(trained, pretrained, copy_of_pretrained, serve):
    def client_of(folder):
        return InferenceClient(str(serve(folder).base_url))

    model = trained("classify")
    (best,) = client_of(model.path).text_classification("my van", top_k=1, function_to_apply="none")
    assert (best.label, best.score > 1) == ("delivery", True)
    expected = trained("multilabel").predict("my parcel")["scores"]
    found = client_of(trained("multilabel").path).text_classification("my parcel")
    assert close({entry.label: entry.score for entry in found}, expected)

    tagger, text = client_of(trained("tag").path), "we saw acme ltd to oslo"
    (entity,) = tagger.token_classification(
        text, aggregation_strategy="simple", ignore_labels=["LOC"], stride=8
    )
    assert (entity.entity_group, entity.word) == ("ORG", "acme ltd")
    assert [
        word.entity for word in tagger.token_classification(text, aggregation_strategy="none")
    ] == ["B-ORG", "I-ORG", "B-LOC"]

    answerer = client_of(trained("qa").path)
    options = {
        "handle_impossible_answer": False,
        "max_answer_len": 1,
        "doc_stride": 16,
        "max_seq_len": 128,
        "max_question_len": 8,
        "align_to_words": True,
    }
    answers = answerer.question_answering(
        "where", "we saw the my oslo is today", top_k=3, **options
    )
    assert (answers[0].answer, [len(a.answer.split()) for a in answers]) == ("oslo", [1, 1, 1])

    filled = client_of(pretrained).fill_mask(
        "my [MASK] was [MASK]", targets=["van", "crash"], top_k=1
    )
    assert [entry.sequence.count("[MASK]") for entry in filled] == [1, 1]
    assert {entry.token_str for entry in filled} <= {"van", "crash"}

    folder = as_sentence_model(copy_of_pretrained)
    (folder / "config_sentence_transformers.json").write_text('{"prompts": {"query": "who "}}')
    embedder, vectors = client_of(folder), bertie.embed(folder, ["van", "who van", "crash"])
    assert close(embedder.feature_extraction("van", prompt_name="query")[0], vectors[1])
    assert close(
        embedder.sentence_similarity("van", ["who van", "crash"]), vectors[1:] @ vectors[0]
    )


def test_the_hub_client_reads_a_model_with_one_output(pretrained, serve, tmp_path):
    rows = [{"text": row["text"], "label": n + 0.5} for n, row in enumerate(topic_rows(9))]
    model = bertie.finetune(rows, tmp_path, model=pretrained, max_steps=1)
    (found,) = InferenceClient(str(serve(tmp_path).base_url)).text_classification("my van")
    assert found.score == pytest.approx(model.predict("my van")["value"], abs=1e-4)


def test_a_pair_for_a_model_of_single_texts_gets_advice_for_http(classifier, serve):
    error = serve(classifier.path).post("/predict", json={"inputs": ["a", "b"]}).json()["error"]
    assert error.endswith("has pairs. Over HTTP, a pair is [a, b], and a batch is [[a], [b]].")


def test_the_hubs_client_gives_classes_to_an_embedding_model(embedder, classifier, serve):
    client, classes = serve(embedder), [words[0] for words in TOPICS.values()]
    found = InferenceClient(str(client.base_url)).zero_shot_classification("my van", classes)
    expected = bertie.predict(embedder, "my van", classes=classes)["scores"]
    assert close([[row.label, row.score] for row in found], list(map(list, expected.items())))
    assert classes[0] not in client.get("/metrics").text
    request = {"inputs": "my van", "parameters": {"candidate_labels": classes}}
    assert serve(classifier.path).post("/", json=request).status_code == 422
