"""Tensors under our names and under a family's own, in both directions."""

import re
from collections.abc import Mapping

import numpy as np

from bertie.batch import Array
from bertie.model.config import EncoderConfig

Tensors = dict[str, Array]
POOLER = "encoder.pooler."

# Parts that transformers does not have, and so are called the same in every family.
_OUR_OWN = {
    "encoder.pooler.norm": "pooler_norm",
    "heads.logits.blend": "layer_weights",
    "heads.logits.mixer": "bilstm",
    "heads.scope.projection": "scope",
    "heads.span.blend": "qa_layer_weights",
    "heads.span.mixer": "qa_bilstm",
}
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_WORDS = "heads.words.projection"
_FUSED, _PARTS = "query_key_value", ("query", "key", "value")


class Names:
    def __init__(self, config: EncoderConfig, architecture: str = "") -> None:
        """`architecture` is transformers' class, on which the names of some heads depend."""
        self._family = family = config.family
        self._group_size = config.group_size
        particular = family.heads_for.get(architecture.partition("For")[2], {})
        encoder = {ours: family.prefix + stored for ours, stored in family.encoder.items()}
        self._stored = {**_OUR_OWN, **encoder, **family.heads, **particular}
        self._ours = {stored: ours for ours, stored in [*self._stored.items(), *particular.items()]}
        if family.decoder:
            self._ours[family.decoder] = _WORDS

    def stored(self, ours: str) -> str:
        module, _, leaf = ours.rpartition(".")
        template = _NUMBER.sub("{}", module)
        if self._family.fused and template.endswith(_PARTS):
            template = f"{template.rpartition('.')[0]}.{_FUSED}"
        found, numbers = self._stored[template], [int(n) for n in _NUMBER.findall(module)]
        if found.count("{}") == 2:
            numbers = list(divmod(numbers[0], self._group_size))
        if ours == f"{_WORDS}.weight":
            found = self._family.decoder or found
        return f"{found.format(*numbers)}.{leaf}"

    def ours(self, stored: str) -> str | None:
        """Our name for a tensor. None for one that no model of ours has, such as `position_ids`."""
        module, _, leaf = stored.rpartition(".")
        template, numbers = _NUMBER.sub("{}", module), [int(n) for n in _NUMBER.findall(module)]
        # An encoder that was saved without a head has no prefix.
        found = self._ours.get(template) or self._ours.get(self._family.prefix + template)
        if len(numbers) == 2:
            numbers = [numbers[0] * self._group_size + numbers[1]]
        leaf = {"gamma": "weight", "beta": "bias"}.get(leaf, leaf)
        return found and f"{found.format(*numbers)}.{leaf}"

    def from_stored(self, stored: Mapping[str, Array]) -> Tensors:
        """The tensors that we know, as we compute with them."""
        tensors: Tensors = {}
        for name, tensor in stored.items():
            ours = self.ours(name)
            if ours and _FUSED in ours:
                for part, third in zip(_PARTS, np.array_split(tensor, 3), strict=True):
                    tensors[ours.replace(_FUSED, part)] = third
            elif ours:
                tensors[ours] = self._with_gate_moved(ours, tensor)
        return tensors

    def to_stored(self, tensors: Mapping[str, Array]) -> Tensors:
        stored = {}
        for ours, tensor in tensors.items():
            if self._family.fused and (part := ours.split(".")[-2]) in _PARTS:
                tensor = np.concatenate([tensors[ours.replace(part, each)] for each in _PARTS])
            stored[self.stored(ours)] = self._with_gate_moved(ours, tensor)
        if self._family.decoder and f"{_WORDS}.weight" in tensors:
            # An untied decoder reads a bias of its own.
            stored[f"{self._family.decoder}.bias"] = tensors[f"{_WORDS}.bias"]
        return stored

    def _with_gate_moved(self, ours: str, tensor: Array) -> Array:
        is_gated = self._family.fused and ".expand." in ours
        return np.roll(tensor, len(tensor) // 2, axis=0) if is_gated else tensor
