"""Packed, padded and paged attention through cuDNN's graph API (nvidia-cudnn-frontend)."""

import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch

from prims.harness.peers.torch.cudnn_graph import handle_for
from prims.harness.peers.torch.formula import Formula, Tensors
from prims.kinds.attr import Attr
from prims.kinds.sdpa import FACTORS, Sdpa
from prims.tuning import gpu_lock


def formulas(op: Sdpa, attr: Attr) -> Iterator[Formula]:
    if importlib.util.find_spec("cudnn") and not op.softcap and op.sizes.head_size <= 256:
        yield Formula("cuDNN graph", _execute, worth_compiling=False, prepare=lambda t: {"graph": _Graph(op, t)})


def _execute(t: Tensors) -> Any:
    return t["graph"].execute()


class _Graph:
    """A graph, bound to one set of tensors and to outputs of its own."""

    def __init__(self, op: Sdpa, t: Tensors) -> None:
        self._op, self._t, self._bound = op, t, dict[Any, Any]()
        self._cudnn = cudnn = importlib.import_module("cudnn")
        self._handle, f32 = handle_for(torch.cuda.current_device()), cudnn.data_type.FLOAT
        self._graph = graph = cudnn.pygraph(intermediate_data_type=f32, compute_data_type=f32, handle=self._handle)
        factors = [self._input(name, t[name]) for name in FACTORS]
        if op.is_forward:
            self._result = t["queries"].new_empty_strided(op.dst.dims, op.dst.strides)
            self._output("queries", graph.sdpa(*factors, generate_stats=False, **self._options())[0], self._result)
        else:
            self._result = self._backward(factors)
        with gpu_lock.released():
            graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        self._workspace = self._result.new_empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8)

    def execute(self) -> Any:
        self._cudnn.set_stream(handle=self._handle, stream=torch.cuda.current_stream().cuda_stream)
        self._graph.execute(self._bound, self._workspace, handle=self._handle)
        return self._result

    def _backward(self, factors: list[Any]) -> Any:
        op, t, options = self._op, self._t, self._options()
        lse = (t["workspace"].T if op.cu_seqlens_q else t["workspace"]).contiguous()[..., None]
        saved = [self._input("queries", x) for x in (t["dst"], t["diff_dst"], lse)]
        if op.cu_seqlens_q and op.cu_seqlens_k:
            options |= {"max_total_seq_len_q": op.queries.dims[0], "max_total_seq_len_kv": op.keys.dims[0]}
        if op.sinks:
            options["dSink_token"] = self._plain(torch.empty_like(t["sinks"], dtype=torch.float32).view(1, -1, 1, 1))
            options["dSink_token"].set_output(True)
        arrays = [torch.empty_like(t[name]) for name in FACTORS]
        for name, tensor, array in zip(
            FACTORS, self._graph.sdpa_backward(*factors, *saved, **options), arrays, strict=True
        ):
            self._output(name, tensor, array)
        return arrays[0]

    def _options(self) -> dict[str, Any]:
        op, t, (left, right), corners = self._op, self._t, self._op.reach, self._cudnn.diagonal_alignment
        options = {"attn_scale": op.scale, "diagonal_band_right_bound": right}
        options["diagonal_band_left_bound"] = None if left is None else left + 1
        is_top_left = op.causal == "top_left" or op.reach == (None, None)
        options["diagonal_alignment"] = corners.TOP_LEFT if is_top_left else corners.BOTTOM_RIGHT
        if op.is_ragged:
            batch, _, queries, keys = op.score_dims
            for side, longest, option in (("q", queries, "seq_len_q"), ("k", keys, "seq_len_kv")):
                offsets = t.get(f"cu_seqlens_{side}", torch.arange(batch + 1, device=t["keys"].device) * longest)
                options[option] = self._plain(t.get(f"seqlens_{side}", offsets.diff()).int().view(-1, 1, 1, 1))
            options["use_padding_mask"] = True
        if op.page_table:
            table = t["page_table"].int().clamp(min=0)[:, None, :, None]
            options |= {f"paged_attention_{side}_table": self._plain(table) for side in "kv"}
            options["paged_attention_max_seq_len_kv"] = op.sizes.keys
        if op.sinks:
            options["sink_token"] = self._plain(t["sinks"].float().view(1, -1, 1, 1))
        return options

    def _plain(self, array: Any) -> Any:
        tensor = self._graph.tensor_like(array)
        self._bound[tensor] = array
        return tensor

    def _input(self, side: str, array: Any) -> Any:
        return self._bind(side, self._graph.tensor(dim=[1] * 4, stride=[1] * 4, data_type=array.dtype), array)

    def _output(self, side: str, tensor: Any, array: Any) -> None:
        self._bind(side, tensor.set_output(True).set_data_type(array.dtype), array)

    def _bind(self, side: str, tensor: Any, array: Any) -> Any:
        """A packed array is a padded tensor, with each sequence's offset in elements."""
        self._bound[tensor] = array
        if array.ndim == 4:
            return tensor.set_dim(array.shape).set_stride(array.stride())
        offsets, axis = ("cu_seqlens_q", 2) if side == "queries" else ("cu_seqlens_k", 3)
        (_, heads, columns), (row, head, column) = array.shape, array.stride()
        batch, longest = self._op.sizes.batch, self._op.score_dims[axis]
        tensor.set_dim((batch, heads, longest, columns)).set_stride((longest * row, head, row, column))
        tensor.set_ragged_offset(self._plain((self._t[offsets].long() * row).view(-1, 1, 1, 1)))
        return tensor
