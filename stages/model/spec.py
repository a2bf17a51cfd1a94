"""A model's shape and arithmetic, known from headers alone."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from stages.model.layer_extras import LayerInput, LayerScale, MakeLayerInputs
from stages.model.mixers.mixer import Mixer
from stages.model.mlp import NO_MLP, Mlp
from stages.model.mtp.join import Join
from stages.model.ngrams.part import NgramInput
from stages.model.part import Cost, Part, Shape
from stages.model.streams.parts import Spread, Streams
from stages.state import LayerState, StateSpec
from stages.step import Addressing

MTP = "mtp."  # begins the names of a multi-token head's tensors and states


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    context: int  # the longest sequence that the model was trained for
    norm_eps: float
    mixers: tuple[Mixer, ...] = field(metadata={"stored_name": "attention"})  # one for each layer
    mlps: tuple[Mlp, ...]  # likewise
    has_head_norms: bool = False  # on each query and key, before RoPE
    has_post_norms: bool = False  # on the output of each mixer and MLP
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # on the output of each mixer and MLP
    logit_scale: float = 1.0
    logit_cap: float | None = None
    layer_input_size: int = 0  # each layer may take an input of this size from the token alone
    has_layer_scales: bool = False  # on the residual stream, at the end of each layer
    streams: Streams | None = None  # hyper-connections, in place of one residual stream
    ngrams: tuple[NgramInput, ...] = ()
    # A multi-token head is a model of one layer, which begins with a join. Its tensors and states
    # count as the last layer's.
    mtp: "ModelSpec | None" = None
    join: Join | None = None

    @property
    def num_layers(self) -> int:
        return len(self.mixers)

    @property
    def stream_width(self) -> int:
        """Of the residual stream, or all of them side by side."""
        return self.hidden_size * (self.streams.count if self.streams else 1)

    @property
    def has_input_norms(self) -> bool:
        """Before each mixer and MLP, and before the head."""
        return not (self.streams and self.streams.has_own_norms)

    @property
    def lookback(self) -> int:
        """How many token ids from before its first a Span must bring."""
        return max((len(ngrams.multipliers) - 1 for ngrams in self.ngrams), default=0)

    def carried_width(self, cut: int) -> int:
        """Of what layer 0 makes for the layers from `cut` on."""
        return (self.num_layers - cut) * self.layer_input_size

    def hidden_width(self, cut: int) -> int:
        """Of a row on its way to a stage that begins with this layer."""
        return self.stream_width + self.carried_width(cut)

    @cached_property
    def tables(self) -> frozenset[str]:
        """The tensors that are only looked up, and so stay on disk."""
        return self._names(lambda part: part.tables)

    @cached_property
    def _read_by_first_layer(self) -> frozenset[str]:
        return self._names(lambda part: part.read_by_first_layer)

    def _names(self, of_part: Callable[[Part], Iterable[str]]) -> frozenset[str]:
        parts = ((layer, part) for layer in range(self.num_layers) for part in self.parts(layer))
        return frozenset(f"{layer}.{name}" for layer, part in parts for name in of_part(part))

    def reading_layer(self, name: str) -> int:
        """The layer whose stage reads this tensor."""
        if name == "embedding" or name in self._read_by_first_layer:
            return 0
        return int(name.partition(".")[0]) if name[0].isdigit() else self.num_layers - 1

    @property
    def rope_switch(self) -> int | None:
        """A sequence longer than this uses RoPE variant 1, from its first token on."""
        return next((rope.switch for mixer in self.mixers for rope in mixer.ropes), None)

    @cached_property
    def states(self) -> tuple[LayerState, ...]:
        """All that the layers remember, in their order."""
        layers = range(self.num_layers)
        return tuple(LayerState(layer, s) for layer in layers for s in self.states_of(layer))

    def states_of(self, layer: int) -> list[StateSpec]:
        states = [state for part in self.parts(layer) for state in part.states]
        if self.mtp and layer == self.num_layers - 1:
            states += [replace(state, name=MTP + state.name) for state in self.mtp.states_of(0)]
        return states

    @property
    def window(self) -> int | None:
        """What the pool of window blocks keeps: the widest window of any state."""
        return max((state.window for _, state in self.states if state.window), default=None)

    @property
    def has_slots(self) -> bool:
        """Some state is one slot for each sequence, which cannot be rewound."""
        return any(state.addressing is Addressing.SLOT for _, state in self.states)

    @property
    def has_experts(self) -> bool:
        return any(mlp.experts for mlp in self.mlps)

    @property
    def cuts(self) -> list[int]:
        """The layers that a later stage may begin with. Layers that share state stay together."""
        cuts, needed = [], self.num_layers
        for layer in range(self.num_layers - 1, 0, -1):
            source = self.mixers[layer].source
            needed = min(needed, layer if source is None else source)
            cuts += [layer] * (needed == layer)
        return cuts[::-1]

    def parts(self, layer: int) -> list[Part]:
        """In the order that they run. Loading, planning and the decoder see only these."""
        return self.mixing_parts(layer) + self.later_parts(layer)

    def mixing_parts(self, layer: int) -> list[Part]:
        """Those up to the last that looks at other tokens."""
        parts: list[Part] = []
        if layer == 0 and (self.join or self.streams):
            parts.append(self.join or Spread())
        if self.layer_input_size and layer == 0:
            parts.append(MakeLayerInputs(self.num_layers))
        parts += [ngrams for ngrams in self.ngrams if ngrams.layer == layer]
        return parts + self._connected("attn", self.mixers[layer])

    def later_parts(self, layer: int) -> list[Part]:
        parts = [] if self.mlps[layer] == NO_MLP else self._connected("mlp", self.mlps[layer])
        if self.layer_input_size:
            parts.append(LayerInput(self.mlps[layer].activation))
        if self.has_layer_scales:
            parts.append(LayerScale())
        if self.streams and layer == self.num_layers - 1:
            parts.append(self.streams.last_part)
        return parts

    def _connected(self, name: str, part: Part) -> list[Part]:
        return self.streams.around(name, part) if self.streams else [part]

    def shapes(self) -> Iterator[tuple[str, Shape]]:
        """Every tensor that the model must have, by canonical name.

        Matrices are [outputs, inputs]. One inside a layer may also have "<name>.bias".
        """
        table = (self.vocab_size, self.hidden_size)
        norm = {"final_norm": (self.hidden_size,)} if self.has_input_norms else {}
        yield from {"embedding": table, **norm, "head": table}.items()
        for layer in range(self.num_layers):
            for part in self.parts(layer):
                yield from ((f"{layer}.{name}", s) for name, s in part.shapes(self).items())

    def costs(self, layer: int) -> list[Cost]:
        return [part.cost(self) for part in self.parts(layer)]

    def layer_work(self, layer: int) -> int:
        """One layer's multiplications for one token, but for those that grow with the context."""
        return sum(cost.work for cost in self.costs(layer))
