"""Writes transformers' layers as a program, reading each matrix as its operation is asked for."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from endstop.worker.model.architectures import FAMILIES, NormNames
from endstop.worker.model.delta_net import delta_weights
from endstop.worker.model.inspection import kv_owners, state_layout
from endstop.worker.model.mixtures import ACTIVATIONS, experts_glu, routing_of
from endstop.worker.model.program import (
    SILU,
    Attend,
    Buffer,
    DeltaNet,
    Embed,
    Experts,
    Gate,
    Head,
    Linear,
    Mix,
    Norm,
    Operation,
    RMSNorm,
    Rope,
)
from endstop.worker.weights.matrix import CannotJoin, Projection, join
from endstop.worker.weights.reader import WeightReader

Operations = Iterator[Operation]


def can_translate(config: Any) -> bool:
    return FAMILIES[config.model_type].norms is not None and _activation(config) in ACTIVATIONS


def translate(weights: WeightReader) -> Operations:
    """Call `weights.fill_small_tensors` first."""
    return _Translator(weights).model()


def _activation(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


def _present(module: Any, *names: str) -> list[Any]:
    return [each for name in names if (each := getattr(module, name, None)) is not None]


class _Translator:
    """A block's method takes `norm` for its input, and adds its result to `out` if `add`."""

    def __init__(self, weights: WeightReader) -> None:
        self._weights = weights
        self._config = config = weights.module.config
        self._decoder = weights.module.model
        self._family = FAMILIES[config.model_type]
        self._layout, self._owners = state_layout(weights.module), kv_owners(weights.module)
        self._glu = ACTIVATIONS[_activation(config)]
        self._hidden = Buffer("hidden", config.hidden_size)
        self._ropes: dict[str, Rope] = {}

    def model(self) -> Operations:
        config, decoder = self._config, self._decoder
        yield Head(
            self._hidden,
            self._weights.projection(self._weights.module.lm_head),
            self._norm(decoder.norm),
            1 / getattr(config, "logits_scaling", 1),
            getattr(config, "final_logit_softcapping", None) or 0.0,
        )
        yield _embed(self._hidden, decoder.embed_tokens, getattr(config, "embedding_multiplier", 1))
        if hasattr(decoder, "embed_tokens_per_layer"):
            yield from self._per_layer_inputs()
        for index, layer in enumerate(decoder.layers):
            yield from self._layer(index, layer, self._family.norms or NormNames())

    def _layer(self, index: int, layer: Any, names: NormNames) -> Operations:
        hidden, block = self._hidden, Buffer("block", self._hidden.width)
        norms = [self._norm(getattr(layer, name)) if name else None for name in names]
        mixer = self._delta_net if hasattr(layer, "linear_attn") else self._attention
        scale = getattr(layer, "residual_multiplier", 1)
        bodies = (mixer, self._feed_forward)
        for body, before, after in zip(bodies, norms[0::2], norms[1::2], strict=True):
            if after is None and scale == 1:
                yield from body(layer, before, hidden, True)
            else:
                yield from body(layer, before, block, False)
                yield RMSNorm(block, hidden, after, True) if after else Mix(block, hidden, scale)
        if hasattr(layer, "per_layer_input_gate"):
            yield from self._per_layer_input(index, layer, block)
        if (scalar := float(getattr(layer, "layer_scalar", 1))) != 1:
            yield Mix(hidden, hidden, scalar, keep=0)

    def _attention(self, layer: Any, norm: Norm | None, out: Buffer, add: bool) -> Operations:
        attention, heads = layer.self_attn, self._config.num_attention_heads
        owner = self._owners[attention.layer_idx]
        (kv_heads, size, _), writes = self._layout.kv[owner], owner == attention.layer_idx
        q_width, kv_width = heads * size, kv_heads * size
        parts = self._read(attention, "qkv_proj", "q_proj", "k_proj", "v_proj")
        rope, gate = self._rope(attention), Buffer("qkv", 0)
        if self._family.interleaved_rope and rope:
            parts[:2] = [_pairs_apart(part, size, len(rope.frequencies)) for part in parts[:2]]
        if self._family.gated_queries:  # Each head's gate follows its query. Put the gates first.
            rows = torch.arange(2 * q_width).view(heads, 2, size).flip(1).transpose(0, 1)
            parts[0], gate = parts[0].select(rows.flatten()), Buffer("qkv", q_width)
        yield from self._side_by_side(parts, norm, "qkv")

        qkv = Buffer("qkv", q_width + 2 * kv_width * writes, gate.width)
        keys, values = qkv.part(q_width, kv_width), qkv.part(q_width + kv_width, kv_width)
        if writes and getattr(attention, "v_proj", True) is None:
            yield Mix(keys, values, keep=0)
        for value_norm in _present(attention, "v_norm"):
            yield RMSNorm(values, values, self._norm(value_norm, size))
        qk_norm, norms = None, [self._norm(n) for n in _present(attention, "q_norm", "k_norm")]
        if norms and len(norms[0].gains) == size:
            qk_norm = Norm(torch.cat((norms[0].gains, norms[-1].gains)), norms[0].epsilon)
        else:  # Any that it has are over all the heads at once.
            for part, whole in zip((qkv.part(0, q_width), keys), norms, strict=False):
                yield RMSNorm(part, part, whole)

        attended, parameters = Buffer("attended", q_width), self._config.rope_parameters
        beta = parameters.get("llama_4_scaling_beta")
        yield Attend(
            *(qkv, attended, owner, writes, heads, float(attention.scaling), rope, qk_norm),
            softcap=(attention.attn_logit_softcapping or 0) if self._family.softcap else 0,
            sinks=attention.sinks.float() if hasattr(attention, "sinks") else None,
            query_growth=(beta, parameters["original_max_position_embeddings"]) if beta else (0, 1),
        )
        if gate.width:
            yield Gate(attended, gate)
        yield Linear(attended, out, self._weights.projection(attention.o_proj), add=add)

    def _delta_net(self, layer: Any, norm: Norm | None, out: Buffer, add: bool) -> Operations:
        net = layer.linear_attn
        qkv, ba = Buffer("qkv", net.conv_dim), Buffer("ba", 2 * net.num_v_heads)
        z, mixed = qkv.part(qkv.width, net.value_dim), Buffer("attended", net.value_dim)
        yield from self._side_by_side(self._read(net, "in_proj_qkv", "in_proj_z"), norm, qkv.name)
        yield from self._side_by_side(self._read(net, "in_proj_b", "in_proj_a"), norm, ba.name)
        yield DeltaNet(qkv, ba, mixed, net.layer_idx, delta_weights(net))
        # This norm's gains have no offset, unlike the family's others.
        yield RMSNorm(mixed, mixed, Norm(net.norm.weight.float(), self._config.rms_norm_eps))
        yield Gate(mixed, z, SILU)
        yield Linear(mixed, out, self._weights.projection(net.out_proj), add=add)

    def _feed_forward(self, layer: Any, norm: Norm | None, out: Buffer, add: bool) -> Operations:
        if hasattr(layer, "experts"):
            return self._mlp_beside_experts(layer, norm, out)
        [mlp] = _present(layer, "mlp", "shared_mlp")
        body = self._mixture if hasattr(mlp, "experts") else self._mlp
        return body(mlp, norm, out, add)

    def _mlp(self, mlp: Any, norm: Norm | None, out: Buffer, add: bool) -> Operations:
        parts = self._read(mlp, "gate_up_proj", "input_linear", "gate_proj", "up_proj")
        [down] = _present(mlp, "down_proj", "output_linear")
        gated = Buffer("gated", down.in_features)
        try:
            yield Linear(self._hidden, gated, join(parts), norm, glu=self._glu)
        except CannotJoin:
            yield from self._side_by_side(parts[::-1], norm, gated.name)
            yield Gate(gated, gated.part(gated.width, gated.width), self._glu)
        del parts
        yield Linear(gated, out, self._weights.projection(down), add=add)

    def _mixture(self, block: Any, norm: Norm | None, out: Buffer, add: bool) -> Operations:
        [router], shared = _present(block, "gate", "router"), Buffer("shared", out.width)
        # `out` may be the input, so the shared expert reads it before the others add to it.
        for mlp in (shared_mlps := _present(block, "shared_expert", "shared_experts")):
            yield from self._mlp(mlp, norm, shared, False)
        for gate in self._read(block, "shared_expert_gate"):
            yield Linear(self._hidden, opening := Buffer("logits", 1), gate, norm)
            yield Gate(shared, opening)
        scores = Projection(router.weight, getattr(router, "bias", None))
        yield Linear(self._hidden, logits := Buffer("logits", len(router.weight)), scores, norm)
        yield from self._experts(block.experts, router, logits, norm, out, add)
        if shared_mlps:
            yield Mix(shared, out)

    def _mlp_beside_experts(self, layer: Any, norm: Norm | None, out: Buffer) -> Operations:
        """Gemma 4: each has its own norms, and so has the router."""
        router, routed = layer.router, Buffer("shared", out.width)
        yield from self._mlp(layer.mlp, norm, out, False)
        yield RMSNorm(out, out, self._norm(layer.post_feedforward_layernorm_1))
        router_norm = Norm(router.scale.float() * router.scalar_root_size, router.eps)
        logits = Buffer("logits", router.proj.out_features)
        yield Linear(self._hidden, logits, self._weights.projection(router.proj), router_norm)
        before = self._norm(layer.pre_feedforward_layernorm_2)
        yield from self._experts(layer.experts, router, logits, before, routed, False)
        yield RMSNorm(routed, out, self._norm(layer.post_feedforward_layernorm_2), add=True)

    def _experts(
        self, experts: Any, router: Any, logits: Buffer, norm: Norm | None, out: Buffer, add: bool
    ) -> Operations:
        if not add:
            yield Mix(self._hidden, out, scale=0, keep=0)
        routing, glu = routing_of(router, logits.width), experts_glu(experts) or self._glu
        yield Experts(self._hidden, logits, out, norm, routing, self._weights.experts(experts), glu)

    def _per_layer_inputs(self) -> Operations:
        """Gemma 4's small models: a second embedding, with a slice for each layer."""
        decoder = self._decoder
        inputs = Buffer("per_layer", decoder.embed_tokens_per_layer.embedding_dim)
        projected = Buffer("gated", inputs.width)
        yield _embed(inputs, decoder.embed_tokens_per_layer)
        projection = self._weights.projection(decoder.per_layer_model_projection)
        yield Linear(self._hidden, projected, projection)
        yield Mix(projected, projected, decoder.per_layer_model_projection_scale, keep=0)
        yield RMSNorm(projected, inputs, self._norm(decoder.per_layer_projection_norm), add=True)
        yield Mix(inputs, inputs, decoder.per_layer_input_scale, keep=0)

    def _per_layer_input(self, index: int, layer: Any, block: Buffer) -> Operations:
        width = layer.hidden_size_per_layer_input
        own, gate = Buffer("per_layer", width, index * width), Buffer("gated", width)
        yield Linear(self._hidden, gate, self._weights.projection(layer.per_layer_input_gate))
        yield Gate(own, gate, self._glu)
        yield Linear(own, block, self._weights.projection(layer.per_layer_projection))
        yield RMSNorm(block, self._hidden, self._norm(layer.post_per_layer_input_norm), add=True)

    def _read(self, module: Any, *names: str) -> list[Projection]:
        return [self._weights.projection(layer) for layer in _present(module, *names)]

    def _side_by_side(
        self, parts: Sequence[Projection], norm: Norm | None, buffer: str
    ) -> Operations:
        """One product where the matrices are stored alike, and otherwise one for each."""
        with suppress(CannotJoin):
            parts = [join(parts)]
        start = 0
        for part in parts:
            yield Linear(self._hidden, Buffer(buffer, part.matrix.shape[0], start), part, norm)
            start += part.matrix.shape[0]

    def _norm(self, module: Any, width: int = 0) -> Norm:
        """`width` is for one that has no gains."""
        if not hasattr(module, "weight"):
            gains = torch.ones(width, device=self._decoder.norm.weight.device)
        else:
            gains = module.weight.float() + self._family.gain_offset
        return Norm(gains, float(self._config.rms_norm_eps))

    def _rope(self, attention: Any) -> Rope | None:
        module, prefix = self._decoder.rotary_emb, ""
        if module is None or not getattr(attention, "use_rope", True):
            return None
        if not hasattr(module, "inv_freq"):
            prefix = f"{self._config.layer_types[attention.layer_idx]}_"
        frequencies, scaling = (
            getattr(module, prefix + name) for name in ("inv_freq", "attention_scaling")
        )
        return self._ropes.setdefault(prefix, Rope(frequencies.float(), float(scaling)))


def _embed(out: Buffer, embedding: Any, multiplier: float = 1.0) -> Embed:
    return Embed(out, embedding.weight, multiplier * getattr(embedding, "scalar_embed_scale", 1))


def _pairs_apart(projection: Projection, size: int, pairs: int) -> Projection:
    """Reorder each head's outputs, so that RoPE's neighbours become `i` and `i + pairs`."""
    rows = torch.arange(projection.matrix.shape[0]).view(-1, size)
    turned, rest = rows[:, : 2 * pairs], rows[:, 2 * pairs :]
    return projection.select(torch.cat((turned[:, 0::2], turned[:, 1::2], rest), 1).flatten())
