"""EAGLE as its authors define it: float64, no cache, and features from transformers' own model."""

import json
from collections import namedtuple

import torch
from safetensors.torch import load_file

from support.checkpoints import mtp_modules
from support.heads import AUX_LAYERS_KEY

# layer_inputs[i] is the residual stream entering layer i; the last one enters the final norm.
Trace = namedtuple("Trace", "token_ids layer_inputs final positions")
Node = namedtuple("Node", "path score states")


@torch.no_grad()
def trace_target(reference, messages, answer_ids):
    """What the target computes for a prompt and its answer, in one pass."""
    inputs = dict(reference.inputs(messages))
    answer = torch.tensor([answer_ids])
    tails = {"input_ids": answer, "attention_mask": 1, "mm_token_type_ids": 0}
    for name in tails.keys() & inputs.keys():
        inputs[name] = torch.cat([inputs[name], answer * 0 + tails[name]], dim=1)
    decoder, layer_inputs, seen = reference.model.get_decoder(), [], {}

    def keep_input(_, args, kwargs):
        layer_inputs.append((args[0] if args else kwargs["hidden_states"])[0].double())

    def keep_positions(_, args, kwargs):
        seen["positions"] = args[1] if len(args) > 1 else kwargs["position_ids"]

    hooks = [
        module.register_forward_pre_hook(keep_input, with_kwargs=True)
        for module in (*decoder.layers, decoder.norm)
    ]
    hooks.append(decoder.rotary_emb.register_forward_pre_hook(keep_positions, with_kwargs=True))
    reference.model(**inputs)
    for hook in hooks:
        hook.remove()
    final = decoder.norm(layer_inputs[-1].float()).double()
    positions = seen["positions"].reshape(-1, len(final)).expand(3, -1)
    # The last drafts run past the answer's end.
    positions = torch.cat([positions, positions[:, -1:] + torch.arange(1, 9)], dim=1)
    return Trace(inputs["input_ids"][0].tolist(), layer_inputs, final, positions)


class ReferenceHead:
    def __init__(
        self, folder, target, draft_image_embeddings="placeholder", draft_positions="auto"
    ):
        config = json.loads((folder / "config.json").read_text())
        if "transformer_layer_config" in config:
            config = {"norm_before_residual": True} | config | config["transformer_layer_config"]
        if (folder / "pytorch_model.bin").exists():
            stored = torch.load(folder / "pytorch_model.bin")
        else:
            stored = load_file(folder / "model.safetensors")
        self.is_eagle3 = "lm_head.weight" in stored
        borrowed = {
            "embed_tokens.weight": target.get_input_embeddings().weight,
            "lm_head.weight": target.get_output_embeddings().weight,
        }
        self.weights = {
            name.removeprefix("midlayer.").removeprefix("layers.0."): tensor.detach().double()
            for name, tensor in (borrowed | stored).items()
        }
        self.token_ids = torch.arange(len(self.weights["lm_head.weight"])) + stored.get("d2t", 0)
        self.config, self.target_config = config, target.config
        self.reads_images = draft_image_embeddings == "target"
        self.rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        self.mrope = self.rope if "mrope_section" in self.rope else None
        if draft_positions == "index":
            self.mrope = None
        elif draft_positions == "mrope" and not self.mrope:
            self.mrope = target.config.get_text_config().rope_parameters

    def draft(self, trace, num_known, steps, topk, tokens):
        """The tree's paths after `num_known` tokens, and the logits at each depth, best first."""
        # Slot i pairs feature i with token i + 1, at position i.
        embed = self.weights["embed_tokens.weight"]
        token_ids = torch.tensor(trace.token_ids[1:num_known])
        embeddings = embed[token_ids]
        if self.reads_images:
            is_image = token_ids == self.target_config.image_token_id
            embeddings[is_image] = trace.layer_inputs[0][1:num_known][is_image]

        frontier = [Node((), 0.0, self._features(trace)[: num_known - 1])]
        recorded, logits_by_depth = [], []
        for _ in range(steps):
            children, rows = [], []
            for node in frontier:
                inputs = torch.cat([embeddings, embed[list(node.path)]])
                state, logits = self._forward(node.states, inputs, trace.positions)
                rows.append(logits)
                states = torch.cat([node.states, state[None]])
                for logprob, column in zip(*logits.log_softmax(0).topk(topk), strict=True):
                    path = (*node.path, int(self.token_ids[column]))
                    children.append(Node(path, node.score + float(logprob), states))
            logits_by_depth.append(torch.stack(rows))
            recorded += children
            frontier = sorted(children, key=lambda node: -node.score)[:topk]
        kept = sorted(recorded, key=lambda node: -node.score)[: tokens - 1]
        return [(), *(node.path for node in kept)], logits_by_depth

    def _features(self, trace):
        if not self.is_eagle3:
            return trace.final
        layers = len(trace.layer_inputs) - 1
        aux_hidden_layers = self.config.get(AUX_LAYERS_KEY, [2, layers // 2, layers - 3])
        if "eagle_config" in self.config:
            aux_hidden_layers = [
                output + 1 for output in self.config["eagle_config"][AUX_LAYERS_KEY]
            ]
        parts = [trace.layer_inputs[tap] for tap in aux_hidden_layers]
        if self.config.get("fc_norm"):
            parts = [self._norm(part, f"fc_norm.{i}") for i, part in enumerate(parts)]
        features = torch.cat(parts, dim=1)
        if self.config.get("norm_before_fc"):
            features = self._norm(features, "input_norm")
        return self._linear(features, "fc")

    def _forward(self, states, embeddings, positions):
        """The last slot's next state and logits."""
        if self.is_eagle3:
            normed = self._norm(states, "hidden_norm")
            x = torch.cat([self._norm(embeddings, "input_layernorm"), normed], dim=1)
            residual = normed if self.config.get("norm_before_residual") else states
        else:
            x = residual = self._linear(torch.cat([embeddings, states], dim=1), "fc")
        state = residual[-1] + self._attend_from_last(x, positions[:, : len(x)])
        x = self._norm(state, "post_attention_layernorm")
        gate = torch.nn.functional.silu(self._linear(x, "mlp.gate_proj"))
        state = state + self._linear(gate * self._linear(x, "mlp.up_proj"), "mlp.down_proj")
        output = self._norm(state, "norm") if self.is_eagle3 else state
        return output if self.config.get("norm_output") else state, self._linear(output, "lm_head")

    def _attend_from_last(self, x, positions):
        heads = self.config["num_attention_heads"]
        width = self.config.get("head_dim", self.config["hidden_size"] // heads)
        q, k, v = (self._linear(x, f"self_attn.{n}_proj").view(len(x), -1, width) for n in "qkv")
        turn = torch.exp(1j * self._angles(positions, width // 2))[:, None]
        q, k = (torch.complex(*part.chunk(2, dim=2)) * turn for part in (q, k))
        k, v = (part.repeat_interleave(heads // part.shape[1], dim=1) for part in (k, v))
        shares = ((q[-1] * k.conj()).real.sum(2) / width**0.5).softmax(0)
        return self._linear((shares[:, :, None] * v).sum(0).flatten(), "self_attn.o_proj")

    def _angles(self, positions, pairs):
        theta = self.rope.get("rope_theta", self.config.get("rope_theta", 10000))
        frequencies = theta ** -(torch.arange(pairs).double() / pairs)
        if not self.mrope:
            return torch.arange(positions.shape[1])[:, None] * frequencies
        time, height, width = self.mrope["mrope_section"]
        axes = torch.tensor([0] * time + [1] * height + [2] * width)
        if self.mrope.get("mrope_interleaved"):
            axes[:] = 0
            axes[1 : 3 * height : 3], axes[2 : 3 * width : 3] = 1, 2
        return positions[axes].T * frequencies

    def _linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def _norm(self, x, name):
        scale = (x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).rsqrt()
        return x * scale * self.weights[f"{name}.weight"]


class ReferenceMtpHead(ReferenceHead):
    """The head of a hybrid's published layout, through transformers' own layer, in float32."""

    def __init__(self, target):
        self.modules, self.target, self.target_config = (
            mtp_modules(target).float(),
            target,
            target.config,
        )
        self.weights = {
            "embed_tokens.weight": target.get_input_embeddings().weight.detach().double()
        }
        self.token_ids = torch.arange(len(self.weights["embed_tokens.weight"]))
        self.is_eagle3, self.reads_images = False, True

    @torch.no_grad()
    def _forward(self, states, embeddings, positions):
        head = self.modules
        parts = (
            head.pre_fc_norm_embedding(embeddings.float()),
            head.pre_fc_norm_hidden(states.float()),
        )
        x = head.fc(torch.cat(parts, dim=1))[None]
        rotation = self.target.get_decoder().rotary_emb(x, positions[:, None, : len(states)])
        causal = torch.full((len(states),) * 2, -torch.inf).triu(1)[None, None]
        state = head.norm(head.layers[0](x, position_embeddings=rotation, attention_mask=causal))[
            0, -1
        ]
        return state.double(), self.target.lm_head(state).double()
