"""`prims.torch.sdpa`: its gradients, its operator, and its errors. tests/ops compares the arithmetic with PyTorch's."""

import pytest

import prims

torch = pytest.importorskip("torch")
bridge = pytest.importorskip("prims.torch")


def packed(device, dtype=torch.float64):
    shapes = (9, 4, 4), (11, 2, 4), (11, 2, 3), (4,)
    leaves = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    ends = {"cu_seqlens_q": [0, 2, 2, 8], "cu_seqlens_k": [0, 4, 5, 11]}
    keywords = {name: torch.tensor(values, device=device, dtype=torch.int32) for name, values in ends.items()}
    slopes = torch.rand(4, device=device)
    return leaves, keywords | {"causal": "bottom_right", "window_size": (3, 0), "softcap": 2.0, "alibi_slopes": slopes}


def test_the_gradients_are_those_of_finite_differences(device):
    leaves, keywords = packed(device)
    assert torch.autograd.gradcheck(
        lambda q, k, v, s: bridge.sdpa(q, k, v, sinks=s, **keywords), leaves, fast_mode=True
    )
    assert torch.autograd.gradcheck(lambda q, k, v: bridge.sdpa(q, k, v, **keywords), leaves[:3], fast_mode=True)


def test_it_compiles_whole_with_dropout(device):
    leaves, keywords = packed(device, torch.float32)

    def attend(q, k, v, sinks):
        return bridge.sdpa(q, k, v, sinks=sinks, max_seqlen_q=6, **keywords).square().sum()

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*[torch.autograd.grad(function(*leaves), leaves) for function in (attend, compiled)])

    # dst is linear in the values, so under one mask it is the product of them and their gradient.
    dst = bridge.sdpa(*leaves[:3], dropout_p=0.5, **keywords)
    assert not torch.equal(dst, bridge.sdpa(*leaves[:3], **keywords))
    torch.testing.assert_close((torch.autograd.grad(dst.sum(), leaves[2])[0] * leaves[2]).sum(), dst.sum())


def test_pages_run_forward_and_refuse_a_gradient(device):
    q, cache = torch.randn(1, 2, 1, 8, device=device, requires_grad=True), torch.randn(3, 1, 4, 8, device=device)
    table, lengths = torch.tensor([[2, 0]], device=device), torch.tensor([6], device=device)
    dst, keys = (
        bridge.sdpa(q, cache, cache, page_table=table, seqlens_k=lengths),
        cache[[2, 0]].view(1, 1, 8, 8)[:, :, :6],
    )
    torch.testing.assert_close(dst, torch.softmax(q @ keys.mT / 8**0.5, -1) @ keys)
    with pytest.raises(prims.InvalidArguments, match="a paged cache has no backward pass"):
        dst.sum().backward()


def test_bad_input_is_named(device):
    leaves, keywords = packed(device)
    with pytest.raises(prims.InvalidArguments, match="alibi_slopes requires a gradient"):
        bridge.sdpa(*leaves[:3], **keywords | {"alibi_slopes": leaves[3]})
    with pytest.raises(prims.InvalidArguments, match=r"seqlens_k must be a torch\.Tensor, not a list"):
        bridge.sdpa(*leaves[:3], seqlens_k=[1, 2, 3], **keywords)
    with pytest.raises(prims.InvalidArguments, match=r"or with their cu_seqlens \[total, H, E\]"):
        bridge.sdpa(*leaves[:3])
