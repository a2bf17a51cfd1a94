"""The part of a layer that treats each token alone: a gated MLP, experts, or both."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from stages.exact_math import power
from stages.model.part import Activation, Cost, LayerWeights, Part, Shape

if TYPE_CHECKING:
    from stages.kernels.interface import Buffer
    from stages.model.spec import ModelSpec
    from stages.model.weights import Reader
    from stages.model.workspace import Workspace


@dataclass(frozen=True)
class Experts:
    """A router gives each expert a share of a token, and sends it to those with the largest.

    The shares are the softmax of its logits. In a biased router they are the logits' sigmoids,
    and each has a bias added for the choice alone.
    """

    count: int
    num_chosen: int
    renormalises: bool  # the chosen experts' shares are scaled to add up to 1
    is_biased: bool = False
    # Neighbours form groups. Only those whose two best add up to the most are chosen from.
    num_groups: int = 1
    num_open_groups: int = 1
    scale: float = 1.0  # on the shares, at the end
    uses_softplus: bool = False  # the shares are sqrt(softplus(logit)), biased or not
    is_hashed: bool = False  # a table says which experts each token id goes to
    latent_size: int | None = None  # they work at this width, between two matrices that all share


@dataclass(frozen=True)
class Shared:
    """An MLP beside the experts, which every token passes."""

    size: int
    # "gated" weighs it by a sigmoid of the token. With "normed", it, the router and the experts
    # each have their own norms, and every expert has a scale.
    kind: Literal["plain", "gated", "normed"]


@dataclass(frozen=True)
class Clamp:
    """The gate is at most `limit`, and meets sigmoid(gate * steepness).

    The other half stays within the limit on both sides, and then has `offset` added.
    """

    limit: float
    steepness: float
    offset: float = 1.0


@dataclass(frozen=True)
class Mlp(Part):
    """One layer's MLP, or each of its experts."""

    size: int
    activation: Activation = "silu"
    experts: Experts | None = None
    shared: Shared | None = None
    clamp: Clamp | None = None
    is_gated: bool = True  # if not, there is no "gate", and "up" meets the activation

    @property
    def inner_names(self) -> tuple[str, ...]:
        """The matrices before the activation, in the order in which they are stacked."""
        return ("gate", "up") if self.is_gated else ("up",)

    @property
    def inner_width(self) -> int:
        """Of their products, side by side."""
        return len(self.inner_names) * self.size

    @property
    def is_hashed(self) -> bool:
        return bool(self.experts and self.experts.is_hashed)

    @property
    def dense(self) -> "Mlp | None":
        """The MLP that every token passes."""
        if self.shared:
            return replace(self, size=self.shared.size, experts=None, shared=None)
        return None if self.experts else self

    @property
    def expert_prefixes(self) -> list[str]:
        """What comes before "gate", "up" and "down" in the names of the experts' tensors."""
        return [f"experts.{i}." for i in range(self.experts.count if self.experts else 0)]

    def expert_width(self, model: "ModelSpec") -> int:
        """Of what an expert takes and gives."""
        return (self.experts and self.experts.latent_size) or model.hidden_size

    def shapes(self, model: "ModelSpec") -> dict[str, Shape]:
        hidden, width = model.hidden_size, self.expert_width(model)
        shapes: dict[str, Shape] = {"mlp_norm": (hidden,)} if model.has_input_norms else {}
        sizes = dict.fromkeys(self.expert_prefixes, (self.size, width))
        if self.dense:
            sizes[""] = (self.dense.size, hidden)
        if self.experts:
            shapes["router"] = (self.experts.count, hidden)
        if self.experts and self.experts.is_biased:
            shapes["choice.bias"] = (self.experts.count,)
        if self.experts and self.experts.is_hashed:
            shapes["expert_ids"] = (model.vocab_size, self.experts.num_chosen)
        if self.experts and self.experts.latent_size:
            shapes |= {"latent_in": (width, hidden), "latent_out": (hidden, width)}
        if self.shared and self.shared.kind == "gated":
            shapes["shared_router"] = (1, hidden)
        elif self.shared and self.shared.kind == "normed" and self.experts:
            norms = ("shared_post", "router", "experts", "experts_post")
            shapes |= {f"{name}_norm": (hidden,) for name in norms}
            shapes["expert_scales"] = (self.experts.count,)
        for prefix, shape in sizes.items():
            shapes |= {prefix + name: shape for name in self.inner_names}
            shapes[f"{prefix}down"] = shape[::-1]
        if model.has_post_norms:
            shapes["mlp_post_norm"] = (hidden,)
        return shapes

    def chosen_work(self, model: "ModelSpec") -> int:
        """The multiplications in the experts that one token chooses."""
        count = self.experts.num_chosen * (len(self.inner_names) + 1) if self.experts else 0
        return count * self.size * self.expert_width(model)

    def cost(self, model: "ModelSpec") -> Cost:
        hidden, work, num_matrices = model.hidden_size, 0, len(self.inner_names) + 1
        buffers, input_widths = {}, []
        if self.dense:
            work += num_matrices * self.dense.size * hidden
            buffers["dense", self.dense.size] = num_matrices * self.dense.size
            input_widths.append(self.dense.size)
        if self.experts:
            chosen, num_sums = self.experts.num_chosen, 2 if self.shared else 0
            width, latent = self.expert_width(model), self.experts.latent_size or 0
            work += (self.experts.count + 2 * latent) * hidden
            work += self.chosen_work(model)
            own = chosen * (num_matrices * self.size + width) + num_sums * hidden + 2 * latent
            buffers["experts", chosen * self.size] = own + self.experts.count
            input_widths.append(chosen * self.size)
        return Cost(work, 0, buffers, tuple(input_widths))

    def load(self, reader: "Reader") -> LayerWeights:
        weights = {"gate_up": reader.matrix(*self.inner_names)} if self.dense else {}
        prefixes, storage = self.expert_prefixes, reader.kernels.expert_storage
        inner = [[prefix + name for name in self.inner_names] for prefix in prefixes]
        weights["gate_ups"] = reader.matrices(inner, storage)
        weights["downs"] = reader.matrices([(f"{p}down",) for p in prefixes], storage)
        if self.shared and self.shared.kind == "normed":
            weights["expert_scales"] = storage.vector(reader.floats("expert_scales"))
        if self.experts and self.experts.is_biased:
            weights["choice.bias"] = storage.vector(reader.floats("choice.bias"))
        return weights

    def record(self, work: "Workspace", weights: LayerWeights, layer: int) -> None:
        """The experts begin first, so that a card can take the shared MLP while a CPU has them."""
        if self.shared and self.shared.kind == "normed":
            self._record_normed(work, weights)
            return
        k, batch, x, y = work.kernels, work.batch, work.normed, work.y
        work.norm_input(weights.get("mlp_norm"))
        if latent := self.experts and self.experts.latent_size:
            x = work.product("latent input", work.normed, weights["latent_in"], latent)
            y = work.buffer("latent output", latent)
        if self.experts:
            add = not latent and work.adds_to_y()
            self._mix_experts(work, weights, x, self._route(work, weights), y, add)
        gated = self._gated(work, weights) if self.dense else None
        if self.shared and self.shared.kind == "gated":
            share = work.product("share", work.normed, weights["shared_router"], 1)
            k.modulate(batch, share, "sigmoid", gated, out=gated)
        if self.experts:
            k.finish_experts(batch)
        if latent:
            work.add_product(y, weights["latent_out"], None)
        if self.dense:
            work.add_product(gated, weights["down"], weights.get("mlp_post_norm"))

    def _gated(self, work: "Workspace", weights: LayerWeights) -> "Buffer":
        """The dense MLP, up to its last product."""
        assert self.dense is not None
        gate_up = work.product("gate_up", work.normed, weights["gate_up"], self.dense.inner_width)
        gated = work.buffer("gated", self.dense.size)
        work.kernels.gate(work.batch, gate_up, self.dense, out=gated)
        return gated

    def _route(self, work: "Workspace", weights: LayerWeights, scale: float = 1.0) -> "Buffer":
        assert self.experts is not None
        logits = work.buffer("router", self.experts.count)
        work.kernels.linear(work.batch, work.normed, weights["router"], out=logits, scale=scale)
        return logits

    def _mix_experts(
        self,
        work: "Workspace",
        weights: LayerWeights,
        x: "Buffer",
        logits: "Buffer",
        out: "Buffer",
        add: bool,
    ) -> None:
        assert self.experts is not None
        k, chosen = work.kernels, None
        if self.experts.is_hashed:
            chosen = work.buffer("chosen experts", self.experts.num_chosen)
            k.embed(work.batch, weights["expert_ids"], 1.0, out=chosen)
        matrices = (weights["gate_ups"], weights["downs"])
        choice = (weights.get("expert_scales"), weights.get("choice.bias"), chosen)
        scale = work.model.residual_scale * self.experts.scale
        k.experts(work.batch, x, logits, self, *matrices, scale, out, add, *choice)

    def _record_normed(self, work: "Workspace", weights: LayerWeights) -> None:
        """The shared MLP and the experts are normed apart, and again as a sum."""
        hidden = work.model.hidden_size
        total, routed = work.buffer("total", hidden), work.buffer("routed", hidden)
        work.norm(work.x, weights["router_norm"], out=work.normed)
        logits = self._route(work, weights, scale=power(hidden, -0.5))
        work.norm(work.x, weights["experts_norm"], out=work.normed)
        self._mix_experts(work, weights, work.normed, logits, routed, add=False)
        work.norm(work.x, weights["mlp_norm"], out=work.normed)
        work.kernels.linear(work.batch, self._gated(work, weights), weights["down"], out=total)
        work.norm(total, weights["shared_post_norm"], out=total)
        work.kernels.finish_experts(work.batch)
        work.norm(routed, weights["experts_post_norm"], out=total, add=True)
        work.norm(total, weights["mlp_post_norm"], out=work.x, add=True)


NO_MLP = Mlp(0)  # of a layer that is only a mixer
