"""What the record of a family of models holds."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from qgen.codegen.language.expressions import Array
from qgen.models.metadata import Metadata
from qgen.models.positions import rope_parameters

# Reads one setting of a transformers configuration from the keys that start with the architecture's name.
Setting = Callable[[Metadata], Any]
# From the configuration and the number of a tensor's rows or columns, to the place that the file gives each of them.
Order = Callable[[Any, int], Array]

EXPERT_ROLES = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


@dataclass(frozen=True)
class Architecture:
    """A part of a model is known by its role, which is llama.cpp's usual name for its tensors, such as "attn_q".

    A role means the same in every family. "attn_norm" and "ffn_norm" come before their blocks, and
    "post_attention_norm" and "post_ffw_norm" after them, before the output is added to the block's input. "attn_qkv"
    and "ffn_gate_up" are matrices that have the rows of several one below the other. A layer has those of the parts
    that transformers builds for it.
    """

    name: str  # the value of `general.architecture`
    model_type: str  # transformers' name for the family
    settings: Mapping[str, Setting]  # by their names in transformers' configuration

    # ---- The structure
    outer_parts: Mapping[str, str]  # from a role outside the layers to the path of its module in the model
    layers: str  # the path of the list of layers
    layer_parts: Mapping[str, str]  # from a role to the path of its module in a layer
    norm: Literal["rms", "layer"]
    # From the whole name of a tensor in a layer, to the path of a parameter or buffer that belongs to no part.
    layer_values: Mapping[str, str] = field(default_factory=dict)
    rotary: str | None = None  # the path of the module that gives the angles, if positions rotate q and k
    rotation: Setting = rope_parameters  # reads the setting of that name, if they do
    activation: str = "silu"  # of gated blocks and experts, as `qgen.matmul` names it
    scales_embedding: bool = False  # whether an embedding multiplies its rows by its `embed_scale`
    scales_residuals: bool = False  # whether a block's output gets a factor before it is added to the layer's input
    gated_mlps: tuple[str, ...] = ()  # the paths in a layer of blocks with `gate_proj`, `up_proj` and `down_proj`
    experts: str | None = None  # the path in a layer of the module that holds the parts `EXPERT_ROLES`
    side_inputs: tuple[str, ...] = ()  # settings that, unless zero, give layers more to read than the last one's output
    is_llama_like: bool = False  # whether a layer computes what runtime/cuda/step/passes.py does with these parts
    # From numbers of that pass's `Transformer` to the settings that give them.
    step_settings: Mapping[str, str] = field(default_factory=dict)
    vllm_settings: Mapping[str, Any] = field(default_factory=dict)  # that vLLM reads, and transformers takes as given
    runs_in_older_vllm: bool = True  # the release that qgen/vllm/older.py is for

    # ---- How a file differs from the transformers model
    fits: Callable[[Metadata], bool] = lambda keys: True  # tells apart the records of one name
    renamed: Mapping[str, str] = field(default_factory=dict)  # from a role to the name that this family's files use
    gains_less_one: tuple[str, ...] = ()  # norms that multiply by 1 + weight in transformers; the file has that sum
    row_orders: Mapping[str, Order] = field(default_factory=dict)  # by role
    column_orders: Mapping[str, Order] = field(default_factory=dict)
    conversions: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)  # of a role's stored values
    bias_flags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # settings that say if roles have biases
    has_draft_layers: bool = False  # whether further layers may follow, which guess later tokens and are not loaded
    spare: tuple[str, ...] = ()  # globs of the tensors that a file may have although the model has no place for them

    def parts(self, model: Any) -> Iterator[tuple[str, str]]:
        """Each part's stem, which is the name of its tensors without `.weight` or `.bias`, and its module's path."""
        yield from ((role, path) for role, path in self.outer_parts.items() if _has(model, path))
        for number, layer in enumerate(model.get_submodule(self.layers)):
            for role, path in self.layer_parts.items():
                if _has(layer, path.rpartition(".")[0] if role in EXPERT_ROLES else path):
                    yield f"blk.{number}.{self.renamed.get(role, role)}", f"{self.layers}.{number}.{path}"

    def values(self, model: Any) -> Iterator[tuple[str, str]]:
        """The name and the path of each of the model's `layer_values`."""
        for number, layer in enumerate(model.get_submodule(self.layers)):
            for name, path in self.layer_values.items():
                if _has(layer, path):
                    yield f"blk.{number}.{name}", f"{self.layers}.{number}.{path}"

    def role(self, name: str) -> str:
        """The role of a tensor or of a stem."""
        in_file = re.sub(r"^blk\.\d+\.", "", name).partition(".")[0]
        return next((role for role, renamed in self.renamed.items() if renamed == in_file), in_file)


def _has(module: Any, path: str) -> bool:
    for name in path.split("."):
        module = getattr(module, name, None)
    return module is not None
