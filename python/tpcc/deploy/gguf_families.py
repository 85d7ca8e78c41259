"""How llama.cpp describes each family. Sizes come from the imported graph, which has every default."""

import json
import math
import re
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import MODEL_ARCH, GGUFWriter

from tpcc.errors import UnsupportedError
from tpcc.pretrained import Pretrained, text_config
from tpcc.session import Array, Arrays, Session

UNTURNED = 1e30  # a factor that slows a pair to a stop


def evaluate_dims(graph: dict[str, Any]) -> dict[str, Any]:
    """The model's dims as numbers, and those of a layer as lists. The library works them out."""
    of_layer = [name for name in graph["modules"]["Block"].get("dims", {}) if name != "layer"]
    local = re.compile(rf"\b({'|'.join(['layer', *of_layer])})\b")
    layers = range(int(graph["dims"]["L"]))
    dims = dict(graph["dims"])
    for layer in layers:
        for name, value in (graph["modules"]["Block"].get("dims", {}) | {"layer": layer}).items():
            dims[f"{name}_{layer}"] = local.sub(rf"\g<1>_{layer}", value) if isinstance(value, str) else value
    bare = {"tpcc": 1, "dims": dims, "inputs": {"x": {"shape": [1]}}, "nodes": [], "outputs": ["x"]}
    session = Session()
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "dims.json").write_text(json.dumps(bare))
        plan, _ = session.compile(str(Path(scratch, "dims.json")), ["--target=cpu"])
    values: dict[str, Any] = {name: session.dim(plan, name) for name in graph["dims"]}
    values |= {name: [session.dim(plan, f"{name}_{layer}") for layer in layers] for name in of_layer}
    session.close()
    return {name: int(v) if isinstance(v, float) and v.is_integer() else v for name, v in values.items()}


@dataclass
class Description:
    """A family's function writes its keys, and says how its tensors differ from transformers'."""

    model: Pretrained
    writer: GGUFWriter
    dims: dict[str, Any]
    extra_tensors: Arrays = field(default_factory=dict)
    changes: list[tuple[str, Callable[[Array], Array]]] = field(default_factory=list)  # by a name's ending

    def refuse(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"llama.cpp's {self.writer.arch} has no {what}; use --format hf")

    def rotations(self, module: str = "Rope") -> list[dict[str, Any]]:
        return [node for node in self.model.graph["modules"][module]["nodes"] if node["op"] == "rope"]

    def rope_settings(self, layers: str | None = None) -> dict[str, Any]:
        config = text_config(self.model.config)
        given = config.get("rope_parameters") or {}
        given = given.get(layers, {}) if layers else given
        older = {
            key: config[key] for key in ("rope_theta", "original_max_position_embeddings") if config.get(key)
        }
        return dict(older | given | (config.get("rope_scaling") or {}))

    def theta(self, layers: str | None = None) -> float:
        """Where frequencies are listed, a config that leaves it out has the one that the first two show."""
        rotation = self.rotations()[-1]
        if "theta" in rotation:
            return float(rotation["theta"])
        frequencies = rotation["frequencies"]
        shown = (frequencies[0] / frequencies[1]) ** len(frequencies) if frequencies[1:2] > [0] else 10000
        return float(self.rope_settings(layers).get("rope_theta") or shown)


def _slowing(rotation: dict[str, Any], theta: float) -> Array:
    """By how much each pair turns more slowly than in a plain rope."""
    listed = np.array(rotation["frequencies"], np.float64)
    plain = theta ** -(np.arange(len(listed)) / len(listed))
    return np.where(listed > 0, plain / np.maximum(listed, 1 / UNTURNED), UNTURNED).astype(np.float32)


def _yarn(d: Description, settings: dict[str, Any], gain: float) -> None:
    first = settings.get("original_max_position_embeddings", d.dims["P"])
    factor = settings.get("factor") or d.dims["P"] / first
    is_usual = (
        settings.get("beta_fast") or 32,
        settings.get("beta_slow") or 1,
        settings.get("truncate", True),
    ) == (32, 1, True)
    if not is_usual:
        raise d.refuse("YaRN with other beta_fast, beta_slow or truncate than the usual")
    d.writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    d.writer.add_rope_scaling_factor(factor)
    d.writer.add_rope_scaling_orig_ctx_len(first)
    d.writer.add_rope_scaling_attn_factors(gain / (0.1 * math.log(max(factor, 1)) + 1))


def _rope(d: Description, *, takes_factors: bool = False, layers: str | None = None) -> None:
    rotation, *for_short = d.rotations()
    settings, theta, gain = d.rope_settings(layers), d.theta(layers), rotation.get("scale", 1)
    d.writer.add_rope_freq_base(theta)
    if "frequencies" not in rotation:
        return
    factors = _slowing(rotation, theta)
    if for_short and d.writer.arch in ("llama", "phi3"):
        d.extra_tensors["rope_factors_long.weight"] = factors
        d.extra_tensors["rope_factors_short.weight"] = _slowing(for_short[0], theta)
        d.writer.add_rope_scaling_orig_ctx_len(d.model.graph["generate"]["refill"])
        d.writer.add_rope_scaling_attn_factors(gain)
    elif for_short:
        raise d.refuse("longrope")
    elif gain == 1 and np.allclose(factors, factors[0], rtol=1e-4) and d.writer.arch != "gemma4":
        d.writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        d.writer.add_rope_scaling_factor(float(factors[0]))
    elif takes_factors:
        d.extra_tensors["rope_freqs.weight"] = factors
        if gain != 1:
            d.writer.add_rope_scaling_attn_factors(gain)
    elif settings.get("rope_type", settings.get("type")) == "yarn":
        _yarn(d, settings, gain)
    else:
        raise d.refuse(f"rope scaling of the type {settings.get('rope_type', settings.get('type'))}")


def _sizes(
    d: Description, *, has_windows: bool = False, inner: Any = None, key_heads: Any = None, head: int = 0
) -> None:
    """Within a window's length, a model that lacks the window gives the same."""
    dims, context = d.dims, d.dims["P"]
    if not has_windows and 0 < dims.get("window", 0) < context and any(dims["sliding"]):
        context = dims["window"]
        warnings.warn(
            f"llama.cpp's {d.writer.arch} has no sliding window, so the file's context is {context:,} tokens",
            stacklevel=1,
        )
    d.writer.add_context_length(context)
    d.writer.add_block_count(dims["L"])
    d.writer.add_vocab_size(dims["V"])
    d.writer.add_embedding_length(dims["D"])
    d.writer.add_feed_forward_length(inner or dims["F"])
    d.writer.add_head_count(dims["H"])
    d.writer.add_head_count_kv(key_heads or dims["KV"])
    d.writer.add_key_length(head or dims["S"])
    d.writer.add_value_length(head or dims["S"])
    d.writer.add_rope_dimension_count(int(d.rotations()[0].get("width", head or dims["S"])))
    d.writer.add_layer_norm_rms_eps(dims["eps"])


def _turn_neighbours(d: Description) -> None:
    """Its rope turns neighbouring elements, where transformers' turns a head's two halves."""

    def interleaved(rows: Array) -> Array:
        return rows.reshape(-1, 2, d.dims["S"] // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    d.changes += [(f"{layer}_proj.{kind}", interleaved) for layer in "qk" for kind in ("weight", "bias")]


def _plain(d: Description) -> None:
    _sizes(d)
    _rope(d)


def _llama(d: Description) -> None:
    _sizes(d)
    _rope(d, takes_factors=True)
    _turn_neighbours(d)


def _granite(d: Description) -> None:
    _llama(d)
    d.writer.add_attention_scale(d.dims["scale"])
    d.writer.add_embedding_scale(d.dims["embedding_scale"])
    d.writer.add_residual_scale(d.dims["residual_scale"])
    d.writer.add_logit_scale(d.dims["logits_divisor"])


def _smollm3(d: Description) -> None:
    if any(bool(roped) != bool((layer + 1) % 4) for layer, roped in enumerate(d.dims["roped"])):
        raise d.refuse("other layers without rope than every fourth")
    _plain(d)
    _turn_neighbours(d)


def _phi3(d: Description) -> None:
    _plain(d)
    d.writer.add_sliding_window(0)


def _period_of_windows(d: Description) -> int:
    """The last layer of each period has full attention."""
    sliding = [bool(layer) for layer in d.dims["sliding"]]
    period = [*sliding, False].index(False) + 1
    if any(is_sliding != bool((layer + 1) % period) for layer, is_sliding in enumerate(sliding)):
        raise d.refuse("sliding windows on these layers")
    return period


def _gemma(d: Description, layers_of_27b: int, queries: str) -> None:
    """It adds no 1 to a norm's weight, and tells the queries' scale from the number of layers."""
    dims = d.dims
    _sizes(d, has_windows=True)
    d.writer.add_sliding_window(dims["window"] or dims["P"])
    d.writer.add_sliding_window_pattern(_period_of_windows(d))
    its_scale = (dims["D"] / dims["H"] if dims["L"] == layers_of_27b else dims["S"]) ** -0.5
    d.changes += [
        ("norm.weight", lambda weight: weight + 1),
        (queries, lambda rows: rows * np.float32(dims["scale"] / its_scale)),
    ]


def _gemma2(d: Description) -> None:
    wide_open = 1e6  # a cap that changes nothing
    _gemma(d, 46, "q_proj.weight")
    _rope(d)
    d.writer.add_attn_logit_softcapping(d.dims["attn_cap"] or wide_open)
    d.writer.add_final_logit_softcapping(d.dims["logit_cap"] or wide_open)


def _local_rope(d: Description) -> None:
    (local,) = d.rotations("LocalRope")
    if "theta" not in local:
        raise d.refuse("rope scaling in its sliding layers")
    d.writer.add_rope_freq_base_swa(local["theta"])
    d.writer.add_final_logit_softcapping(d.dims["logit_cap"])  # even for none, as the default may be 30


def _gemma3(d: Description) -> None:
    _gemma(d, 62, "q_norm.weight")
    _rope(d, layers="full_attention")
    _local_rope(d)


def _gemma4(d: Description) -> None:
    dims, writer = d.dims, d.writer
    with_own_keys = dims["local"][: dims["L"] - dims["shared_layers"]]
    if dims["shared_layers"] and with_own_keys[-2:] != [1, 0]:
        raise d.refuse("shared keys but those of a sliding layer and the full one after it")
    _sizes(
        d,
        has_windows=True,
        inner=[int(dims["F"] * (1 + dims["wide_mlp"] * shares)) for shares in dims["shares"]],
        key_heads=[dims["KV"] if local else dims["GlobalKV"] for local in dims["local"]],
        head=dims["GlobalS"],
    )
    writer.add_key_length_swa(dims["S"])
    writer.add_value_length_swa(dims["S"])
    writer.add_rope_dimension_count_swa(dims["S"])
    writer.add_sliding_window(dims["window"] or dims["P"])
    writer.add_sliding_window_pattern([bool(local) for local in dims["local"]])
    writer.add_shared_kv_layers(dims["shared_layers"])
    writer.add_embedding_length_per_layer_input(dims["layer_width"])
    _rope(d, takes_factors=True, layers="full_attention")
    d.extra_tensors.setdefault("rope_freqs.weight", np.ones(dims["GlobalS"] // 2, np.float32))
    _local_rope(d)


def _gpt2(d: Description) -> None:
    dims = d.dims
    if not dims["scales_by_size"] or dims["scales_by_layer"]:
        raise d.refuse("other scale of attention than the usual")
    d.writer.add_context_length(dims["P"])
    d.writer.add_block_count(dims["L"])
    d.writer.add_embedding_length(dims["D"])
    d.writer.add_feed_forward_length(dims["F"])
    d.writer.add_head_count(dims["H"])
    d.writer.add_layer_norm_eps(dims["eps"])
    d.changes += [(f"{layer}.weight", np.transpose) for layer in ("c_attn", "c_proj", "c_fc")]


@dataclass(frozen=True)
class Family:
    arch: MODEL_ARCH
    describe: Callable[[Description], None]
    activation: str = "silu"  # the only one that it has
    biased: tuple[str, ...] = ()  # the dims that may ask for biases


ANY_BIAS = ("qkv_bias", "out_bias", "mlp_bias")
FAMILIES = {
    "llama": Family(MODEL_ARCH.LLAMA, _llama, biased=ANY_BIAS),
    "mistral": Family(MODEL_ARCH.LLAMA, _llama),
    "granite": Family(MODEL_ARCH.GRANITE, _granite, biased=ANY_BIAS),
    "smollm3": Family(MODEL_ARCH.SMOLLM3, _smollm3),
    "qwen2": Family(MODEL_ARCH.QWEN2, _plain, biased=("qkv_bias",)),
    "qwen3": Family(MODEL_ARCH.QWEN3, _plain),
    "olmo2": Family(MODEL_ARCH.OLMO2, _plain),
    "phi3": Family(MODEL_ARCH.PHI3, _phi3),
    "gemma2": Family(MODEL_ARCH.GEMMA2, _gemma2, "gelu tanh"),
    "gemma3_text": Family(MODEL_ARCH.GEMMA3, _gemma3, "gelu tanh"),
    "gemma4_text": Family(MODEL_ARCH.GEMMA4, _gemma4, "gelu tanh"),
    "gpt2": Family(MODEL_ARCH.GPT2, _gpt2, "gelu tanh"),
}


def find_family(model: Pretrained) -> Family:
    name = model.graph["family"]
    if name not in FAMILIES or "generate" not in model.graph:
        kind = name if name not in FAMILIES else "classifiers"
        raise UnsupportedError(
            f"GGUF export is not for {kind}, only for {', '.join(FAMILIES)}; use --format hf"
        )
    return FAMILIES[name]


def describe(model: Pretrained, family: Family, writer: GGUFWriter) -> Description:
    d = Description(model, writer, evaluate_dims(model.graph))
    (node,) = model.graph["modules"]["Activation"]["nodes"]
    if (activation := f"{node['op']} {node.get('approximate', '')}".strip()) != family.activation:
        raise d.refuse(f"activation {activation}")
    for dim in ANY_BIAS:
        if d.dims.get(dim) and dim not in family.biased:
            raise d.refuse(dim)
    family.describe(d)
    return d
