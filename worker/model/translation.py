"""Translates transformers' layers into a program. A matrix is read only when its turn comes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from endstop.worker.model import families
from endstop.worker.model.delta_net import delta_weights
from endstop.worker.model.images import ImageInputs
from endstop.worker.model.inspection import experts_glu, routing_of, state_layout
from endstop.worker.model.program import (
    GELU_TANH,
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
    PlaceImages,
    RMSNorm,
    Rope,
)
from endstop.worker.weights.matrix import CannotJoin, Projection, join
from endstop.worker.weights.reader import WeightReader

Operations = Iterator[Operation]
Block = families.Mixer | families.FeedForward
ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}


def can_translate(config: Any) -> bool:
    return families.FAMILIES[config.model_type].translated and _activation(config) in ACTIVATIONS


def translate(weights: WeightReader, images: ImageInputs | None = None) -> Operations:
    """Call `weights.fill_small_tensors` first."""
    return _Translator(weights, images).model()


def _activation(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


class _Translator:
    """A block's method applies `norm` to the hidden state, and puts its result in `out`.

    A result is added to `out` if that is the hidden state, and overwrites any other buffer.
    """

    def __init__(self, weights: WeightReader, images: ImageInputs | None) -> None:
        self._weights, self._images = weights, images
        self._config = config = weights.module.config
        self._decoder = weights.module.model
        self._family = families.FAMILIES[config.model_type]
        self._layout = state_layout(weights.module)
        self._glu = ACTIVATIONS[_activation(config)]
        self._hidden = Buffer("hidden", config.hidden_size)
        self._block = Buffer("block", config.hidden_size)
        self._epsilon = float(config.rms_norm_eps)
        self._ropes: dict[str, Rope] = {}

    def model(self) -> Operations:
        config, decoder, family = self._config, self._decoder, self._family
        yield Head(
            self._hidden,
            self._weights.projection(self._weights.module.lm_head),
            self._norm(decoder.norm),
            1 / getattr(config, "logits_scaling", 1),
            getattr(config, "final_logit_softcapping", None) or 0.0,
        )
        # Granite's multiplier scales every input, and Gemma's scale only those from the table.
        multiplier = getattr(config, "embedding_multiplier", 1)
        yield _embed(self._hidden, decoder.embed_tokens, multiplier)
        if depth := self._images.depth if self._images else 0:
            yield PlaceImages(self._hidden, 0, multiplier)
        per_layer = family.per_layer_embeddings and config.hidden_size_per_layer_input
        if per_layer:
            yield from self._per_layer_inputs()
        for index, layer in enumerate(decoder.layers):
            norms = [self._norm(getattr(layer, name)) if name else None for name in family.norms]
            mixer = family.mixer(config, index) if callable(family.mixer) else family.mixer
            mlp = family.mlp(config, index) if callable(family.mlp) else family.mlp
            yield from self._sublayer(mixer, layer, *norms[:2])
            yield from self._sublayer(mlp, layer, *norms[2:])
            if per_layer:
                yield from self._per_layer_input(index, layer)
            if (scalar := float(getattr(layer, "layer_scalar", 1))) != 1:
                yield Mix(self._hidden, self._hidden, scalar, keep=0)
            if index + 1 < depth:
                yield PlaceImages(self._hidden, index + 1)

    def _sublayer(
        self, kind: Block, layer: Any, norm: Norm | None, after: Norm | None
    ) -> Operations:
        """Yield a mixer or an MLP, with its two norms and its residual connection."""
        hidden, scale = self._hidden, getattr(layer, "residual_multiplier", 1)
        # With nothing between them, the block's last matmul does the residual sum itself.
        out = hidden if after is None and scale == 1 else self._block
        match kind:
            case families.Attention():
                yield from self._attention(kind, layer.self_attn, norm, out)
            case families.GatedDeltaNet():
                yield from self._delta_net(layer.linear_attn, norm, out)
            case families.Mlp():
                yield from self._mlp(kind, layer, norm, out)
            case families.Moe():
                yield from self._moe(kind, layer.mlp, norm, out)
            case families.MlpBesideMoe():
                yield from self._mlp_beside_moe(layer, norm, out)
        if out != hidden:
            yield RMSNorm(out, hidden, after, True) if after else Mix(out, hidden, scale)

    def _attention(
        self, kind: families.Attention, attention: Any, norm: Norm | None, out: Buffer
    ) -> Operations:
        heads, owner = self._config.num_attention_heads, self._layout.kv_owners[attention.layer_idx]
        shape, writes = self._layout.kv[owner], owner == attention.layer_idx
        kv_heads, size, _ = shape
        q_width, kv_width = heads * size, kv_heads * size
        # A layer that shares another's KV cache computes only queries.
        parts = self._read(attention, *(kind.qkv if writes else kind.qkv[:1]))
        rope, gate = self._rope(attention), Buffer("qkv", 0)
        if kind.interleaved_rope and rope:
            parts[:2] = [
                _deinterleave_rope(part, size, len(rope.frequencies)) for part in parts[:2]
            ]
        if kind.gated_queries:  # Each head's gate follows its query. Put the gates first.
            rows = torch.arange(2 * q_width).view(heads, 2, size).flip(1).transpose(0, 1)
            parts[0], gate = parts[0].select(rows.flatten()), Buffer("qkv", q_width)
        yield from self._fused_linears(parts, norm, "qkv")

        qkv = Buffer("qkv", q_width + 2 * kv_width * writes, gate.width)
        queries, keys = qkv.part(0, q_width), qkv.part(q_width, kv_width)
        values = qkv.part(q_width + kv_width, kv_width)
        if writes and kind.keys_as_values:
            yield Mix(keys, values, keep=0)
        if writes and kind.value_norm:  # This norm has no weights.
            ones = torch.ones(size, device=self._decoder.norm.weight.device)
            yield RMSNorm(values, values, Norm(ones, self._epsilon))
        qk_norm = None
        if kind.qk_norm == "per_head":
            modules = (attention.q_norm, attention.k_norm if writes else attention.q_norm)
            qk_norm = Norm(torch.cat([self._norm(each).gains for each in modules]), self._epsilon)
        elif kind.qk_norm == "all_heads":
            yield RMSNorm(queries, queries, self._norm(attention.q_norm))
            yield RMSNorm(keys, keys, self._norm(attention.k_norm))

        attended, parameters = Buffer("attended", q_width), self._config.rope_parameters
        beta = parameters.get("llama_4_scaling_beta")
        yield Attend(
            *(qkv, attended, owner, writes, heads, float(attention.scaling), rope, qk_norm),
            softcap=(attention.attn_logit_softcapping or 0) if kind.softcap else 0,
            sinks=attention.sinks.float() if kind.sinks else None,
            query_growth=(beta, parameters["original_max_position_embeddings"]) if beta else (0, 1),
            bidirectional=bool(self._images and self._images.is_bidirectional(shape)),
        )
        if gate.width:
            yield Gate(attended, gate)
        yield self._linear(attended, out, attention.o_proj)

    def _delta_net(self, net: Any, norm: Norm | None, out: Buffer) -> Operations:
        qkv, ba = Buffer("qkv", net.conv_dim), Buffer("ba", 2 * net.num_v_heads)
        z, mixed = qkv.part(qkv.width, net.value_dim), Buffer("attended", net.value_dim)
        yield from self._fused_linears(self._read(net, "in_proj_qkv", "in_proj_z"), norm, qkv.name)
        yield from self._fused_linears(self._read(net, "in_proj_b", "in_proj_a"), norm, ba.name)
        yield DeltaNet(qkv, ba, mixed, net.layer_idx, delta_weights(net))
        # This norm's gains have no offset, unlike the family's others.
        yield RMSNorm(mixed, mixed, Norm(net.norm.weight.float(), self._epsilon))
        yield Gate(mixed, z, SILU)
        yield self._linear(mixed, out, net.out_proj)

    def _mlp(self, kind: families.Mlp, parent: Any, norm: Norm | None, out: Buffer) -> Operations:
        mlp = getattr(parent, kind.module)
        parts, down = self._read(mlp, *kind.gate_up), getattr(mlp, kind.down)
        gated = Buffer("gated", down.in_features)
        try:
            yield Linear(self._hidden, gated, join(parts), norm, glu=self._glu)
        except CannotJoin:
            yield from self._fused_linears(parts[::-1], norm, gated.name)
            yield Gate(gated, gated.part(gated.width, gated.width), self._glu)
        del parts
        yield self._linear(gated, out, down)

    def _moe(self, kind: families.Moe, block: Any, norm: Norm | None, out: Buffer) -> Operations:
        router, shared = getattr(block, kind.router), Buffer("shared", out.width)
        # `out` may be the input, so the shared expert reads it before the others add to it.
        if kind.shared_expert:
            yield from self._mlp(kind.shared_expert, block, norm, shared)
        if kind.shared_expert_gate:
            gate = Buffer("logits", 1)
            yield self._linear(self._hidden, gate, block.shared_expert_gate, norm)
            yield Gate(shared, gate)
        scores = Projection(router.weight, getattr(router, "bias", None))
        yield Linear(self._hidden, logits := Buffer("logits", len(router.weight)), scores, norm)
        yield from self._experts(block.experts, router, logits, norm, out)
        if kind.shared_expert:
            yield Mix(shared, out)

    def _mlp_beside_moe(self, layer: Any, norm: Norm | None, out: Buffer) -> Operations:
        router, routed = layer.router, Buffer("shared", out.width)
        yield from self._mlp(families.Mlp(), layer, norm, out)
        yield RMSNorm(out, out, self._norm(layer.post_feedforward_layernorm_1))
        router_norm = Norm(router.scale.float() * router.scalar_root_size, router.eps)
        logits = Buffer("logits", router.proj.out_features)
        yield self._linear(self._hidden, logits, router.proj, router_norm)
        before = self._norm(layer.pre_feedforward_layernorm_2)
        yield from self._experts(layer.experts, router, logits, before, routed)
        yield RMSNorm(routed, out, self._norm(layer.post_feedforward_layernorm_2), add=True)

    def _experts(
        self, experts: Any, router: Any, logits: Buffer, norm: Norm | None, out: Buffer
    ) -> Operations:
        if out != self._hidden:
            yield Mix(self._hidden, out, scale=0, keep=0)
        routing, glu = routing_of(router, logits.width), experts_glu(experts) or self._glu
        yield Experts(self._hidden, logits, out, norm, routing, self._weights.experts(experts), glu)

    def _per_layer_inputs(self) -> Operations:
        """Gemma 4's small models have a second embedding, with a slice for each layer."""
        decoder = self._decoder
        inputs = Buffer("per_layer", decoder.embed_tokens_per_layer.embedding_dim)
        projected = Buffer("gated", inputs.width)
        yield _embed(inputs, decoder.embed_tokens_per_layer)
        yield self._linear(self._hidden, projected, decoder.per_layer_model_projection)
        yield Mix(projected, projected, decoder.per_layer_model_projection_scale, keep=0)
        yield RMSNorm(projected, inputs, self._norm(decoder.per_layer_projection_norm), add=True)
        yield Mix(inputs, inputs, decoder.per_layer_input_scale, keep=0)

    def _per_layer_input(self, index: int, layer: Any) -> Operations:
        width, block = layer.hidden_size_per_layer_input, self._block
        own, gate = Buffer("per_layer", width, index * width), Buffer("gated", width)
        yield self._linear(self._hidden, gate, layer.per_layer_input_gate)
        yield Gate(own, gate, self._glu)
        yield self._linear(own, block, layer.per_layer_projection)
        yield RMSNorm(block, self._hidden, self._norm(layer.post_per_layer_input_norm), add=True)

    def _linear(self, x: Buffer, out: Buffer, module: Any, norm: Norm | None = None) -> Linear:
        return Linear(x, out, self._weights.projection(module), norm, add=out == self._hidden)

    def _read(self, module: Any, *names: str) -> list[Projection]:
        return [self._weights.projection(getattr(module, name)) for name in names]

    def _fused_linears(
        self, parts: Sequence[Projection], norm: Norm | None, buffer: str
    ) -> Operations:
        """Yield one fused matmul if the matrices are stored alike, and otherwise one for each."""
        with suppress(CannotJoin):
            parts = [join(parts)]
        start = 0
        for part in parts:
            yield Linear(self._hidden, Buffer(buffer, part.matrix.shape[0], start), part, norm)
            start += part.matrix.shape[0]

    def _norm(self, module: Any) -> Norm:
        return Norm(module.weight.float() + self._family.gain_offset, self._epsilon)

    def _rope(self, attention: Any) -> Rope | None:
        module, prefix = self._decoder.rotary_emb, ""
        if module is None or not getattr(attention, "use_rope", True):
            return None
        if not hasattr(module, "inv_freq"):  # Each type of layer has its own frequencies.
            prefix = f"{self._config.layer_types[attention.layer_idx]}_"
        frequencies = getattr(module, f"{prefix}inv_freq").float()
        scaling = float(getattr(module, f"{prefix}attention_scaling"))
        axes = self._images.rope_axes(frequencies) if self._images else None
        return self._ropes.setdefault(prefix, Rope(frequencies, scaling, axes))


def _embed(out: Buffer, embedding: Any, multiplier: float = 1.0) -> Embed:
    return Embed(out, embedding.weight, multiplier * getattr(embedding, "scalar_embed_scale", 1))


def _deinterleave_rope(projection: Projection, size: int, pairs: int) -> Projection:
    """Reorder each head's outputs, so that RoPE's neighbours become `i` and `i + pairs`."""
    rows = torch.arange(projection.matrix.shape[0]).view(-1, size)
    rotated, rest = rows[:, : 2 * pairs], rows[:, 2 * pairs :]
    return projection.select(torch.cat((rotated[:, 0::2], rotated[:, 1::2], rest), 1).flatten())
