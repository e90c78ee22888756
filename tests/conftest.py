import functools
import json
import os
import shutil

import pytest
import safetensors.numpy
import torch
import transformers
from hypothesis import settings
from support import (
    TOPICS,
    VOCABULARY,
    as_sentence_model,
    prose_documents,
    reference_config,
    topic_rows,
    write_corpus_file,
)
from task_data import EVERY_TASK, flags_for

import bertie
from bertie.cli import main
from bertie.datasets.corpus.shards import Corpus
from bertie.model.folder import ModelFolder

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
# The models here are too small to share out, and the tests already run side by side.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # for ONNX Runtime, and for the processes that tests start


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """A very small BERT with random weights, written by transformers."""
    folder = tmp_path_factory.mktemp("pretrained")
    torch.manual_seed(0)
    model = transformers.BertForPreTraining(reference_config())
    with torch.no_grad():
        for parameter in model.parameters():
            # Biases of 0 and norms of 1 would hide a swapped or missing tensor.
            parameter.add_(torch.randn_like(parameter) * 0.02)
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n", encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": True}))
    return folder


@pytest.fixture
def copy_of_pretrained(pretrained, tmp_path):
    return shutil.copytree(pretrained, tmp_path / "copy")


@pytest.fixture(scope="session")
def classifier(pretrained, tmp_path_factory):
    out = tmp_path_factory.mktemp("classifier")
    return bertie.finetune(topic_rows(90), out, model=pretrained, lr=3e-3, max_steps=80)


@pytest.fixture(scope="session")
def embedder(pretrained, tmp_path_factory):
    """A sentence-transformers folder in which the words of each topic point the same way."""
    folder = as_sentence_model(shutil.copytree(pretrained, tmp_path_factory.mktemp("e") / "model"))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 512}')
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    table = tensors["bert.embeddings.word_embeddings.weight"]
    for words in TOPICS.values():
        rows = [VOCABULARY.index(word) for word in words]
        table[rows] = 4 * table[rows[0]] + table[rows]
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="session")
def probe(embedder, tmp_path_factory):
    out = tmp_path_factory.mktemp("probe")
    return bertie.finetune(topic_rows(90), out, model=embedder, method="probe")


@pytest.fixture(autouse=True)
def _skip_plots(request, monkeypatch):
    """Drawing takes longer than most of these runs, so only the tests of reports do it."""
    if "report" not in request.module.__name__:
        monkeypatch.setattr("bertie.workflows.reports.plots._Plot.url", lambda plot, *_, **__: "")


@pytest.fixture(autouse=True)
def _time_students_briefly(monkeypatch):
    monkeypatch.setattr("bertie.workflows.distill.judging._SHORTEST_TIMING", 0.01)


@pytest.fixture
def write(tmp_path):
    def write_file(name, content, encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write_file


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Gives its exit code, output and error output."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def tokenizer(pretrained):
    return ModelFolder(pretrained).tokenizer


@pytest.fixture(scope="session")
def trained(pretrained, tmp_path_factory):
    """A model for the named task, trained once on that task's rows."""

    @functools.cache
    def model(task):
        rows, out = EVERY_TASK[task](64), tmp_path_factory.mktemp(task)
        settings = {"lr": 5e-3, "max_steps": 150, "batch_size": 16, "patience": 0} | flags_for(task)
        return bertie.finetune(
            rows, out, model=pretrained, valid=rows, keep_overlap=True, **settings
        )

    return model


@pytest.fixture(scope="session")
def corpus_file(tmp_path_factory):
    return write_corpus_file(tmp_path_factory.mktemp("text") / "corpus.txt", prose_documents(60))


@pytest.fixture(scope="session")
def corpus(corpus_file, pretrained, tmp_path_factory):
    out = tmp_path_factory.mktemp("corpus")
    bertie.prepare(corpus_file, out, vocab=pretrained, valid_share=0.1)
    return Corpus(out)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("needs Chromium on the PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def finetune(embedder, tmp_path):
    def run(rows, **settings):
        return bertie.finetune(
            rows, tmp_path / "out", **{"model": embedder, "overwrite": True} | settings
        )

    return run
