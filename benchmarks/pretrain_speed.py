"""Pre-training speed on a CPU, against transformers' BertForPreTraining, with the paper's dropout.

    python benchmarks/pretrain_speed.py PREPARED_CORPUS [--size tiny] [--steps 8]

bertie's time includes drawing and masking its examples. The peer gets the same ones ready-made.
As it comes, it projects every token onto the vocabulary. The fair one projects only the masked.
The sampled words are those of a small model's default recipe, and no peer has them.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

from contest import (
    bertie_updates,
    compete,
    encoder_operations,
    masked_inputs,
    masked_only_model,
    report,
    transformers_updates,
)

from bertie.cpu import keep_freed_memory
from bertie.datasets.corpus.shards import Corpus
from bertie.model.config import EncoderConfig
from bertie.settings import PretrainSettings
from bertie.tasks.objective import WORDS, Objective
from bertie.training.loop import Step
from bertie.workflows.pretrain.plan import plan_pretraining
from bertie.workflows.pretrain.workflow import resolve_recipe


def planned(folder, config, settings, budget=1):
    return plan_pretraining(resolve_recipe(settings)[0], config, Corpus(folder), "cpu", budget)


def bertie_steps(folder, config, settings):
    import torch

    from bertie.nn import Encoder
    from bertie.nn.device import token_budget
    from bertie.nn.network import Network

    keep_freed_memory()
    budget = token_budget(config, torch.device("cpu"), selected_share=0.15)
    stream, plan = planned(folder, config, settings, budget)
    network = Network(Encoder(config), Objective().outputs(config))
    yield from bertie_updates(network, plan, lambda step: stream.examples(step, 0))


def transformers_steps(config, batches, rate, is_fair):
    import transformers

    if is_fair:
        keep_freed_memory()
    shape = transformers.BertConfig(**config.to_json(), attn_implementation="sdpa")
    model = (masked_only_model if is_fair else transformers.BertForPreTraining)(shape)
    yield from transformers_updates(model, list(map(masked_inputs, batches)), rate)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--size", default="tiny")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--turn", type=int, default=1, help="steps before the next rival's turn")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--length", type=int, default=128)
    arguments = parser.parse_args()
    folder, steps = arguments.corpus, arguments.steps
    config = EncoderConfig.of_size(arguments.size, vocab_size=Corpus(folder).tokenizer.size)
    settings = PretrainSettings(
        recipe="paper", batch_size=arguments.batch_size, max_length=arguments.length
    )

    # Long enough to include the planning of new blocks of pairs.
    stream, plan = planned(folder, config, settings)
    started, timed_steps = time.process_time(), 500
    for step in range(timed_steps):
        Step(stream.examples(step, 0), 65536)
    drawing = (time.process_time() - started) / timed_steps
    print(f"One core draws and packs {stream.tokens(1) / drawing:,.0f} tokens a second.")
    if not steps:
        return

    batches = [stream.examples(step, 0) for step in range(steps + 1)]
    rivals = {
        "bertie": (bertie_steps, (folder, config, settings)),
        "transformers, masked tokens only, with bertie's malloc setting": (
            transformers_steps,
            (config, batches, plan.lr, True),
        ),
        "transformers": (transformers_steps, (config, batches, plan.lr, False)),
        "bertie, with sampled words": (
            bertie_steps,
            (folder, config, replace(settings, sampled_words=2047)),
        ),
    }
    results, ceiling = compete(rivals, steps, turn=arguments.turn)
    examples = [example for batch in batches[1:] for example in batch]  # the first warms up
    selected = [len(example.targets[WORDS]) for example in examples]
    head = 6 * sum(selected) * config.hidden_size * (config.hidden_size + config.vocab_size)
    encoder = sum(
        encoder_operations(config, e.tokens, rows + 1)
        for e, rows in zip(examples, selected, strict=True)
    )
    report(results, sum(example.tokens for example in examples), "tokens", encoder + head, ceiling)
    print(f"Drawing the examples is {drawing * steps / results['bertie'].seconds:.1%} of its step.")


if __name__ == "__main__":
    main()
