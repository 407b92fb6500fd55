"""Operations that only CUDA has, in plain torch and by their documented rules. Each refuses what CUDA's refuses."""

import torch

_HALVES = (torch.float16, torch.bfloat16)


def attention_by_rows(query, key, value, query_edges, key_edges, scale, window, with_lse=False):
    """FlashAttention's rule: query i sees the keys from i + keys - queries - left to that + left + right."""
    rows, lse, (left, right) = [], [], window
    states = ((query, query_edges), (key, key_edges), (value, key_edges))
    for q, k, v in zip(*(x.split(edges.diff().tolist()) for x, edges in states), strict=True):
        ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
        mask = (ahead <= right) & ((ahead >= -left) | (left < 0))
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * scale
        rows.append(torch.einsum("hqk,khd->qhd", scores.where(mask, -torch.inf).softmax(-1), v.float()))
        lse.append(scores.where(mask, -torch.inf).logsumexp(-1).detach())
    attended = torch.cat(rows).to(query.dtype).contiguous()
    return (attended, torch.cat(lse, 1)) if with_lse else attended


def _varlen_attn(query, key, value, cu_seq_q, cu_seq_k, scale, window_size, **_):
    attended, lse = attention_by_rows(query, key, value, cu_seq_q, cu_seq_k, scale, window_size, with_lse=True)
    return attended, lse, torch.zeros(2, dtype=torch.uint64)


def _varlen_attn_backward(grad_out, query, key, value, cu_seq_q, cu_seq_k, scale, window_size, **_):
    # A dispatch mode runs below autograd.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        states = [x.detach().clone().requires_grad_() for x in (query, key, value)]
        return torch.autograd.grad(attention_by_rows(*states, cu_seq_q, cu_seq_k, scale, window_size), states, grad_out)


def _efficient_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, **more):
    attended = attention_by_rows(query[0], key[0], value[0], cu_seqlens_q, cu_seqlens_k, scale, (-1, 0))[None]
    places = -(-max_seqlen_q // 32) * 32 if more.get("compute_log_sumexp") else 0
    lse, seed = torch.zeros(len(cu_seqlens_q) - 1, query.shape[2], places), torch.zeros((), dtype=torch.long)
    return attended, lse, seed, seed.clone(), max_seqlen_q, max_seqlen_k


def _efficient_attention_backward(grad_out_, query, key, value, cu_seqlens_q, cu_seqlens_k, scale, **_):
    states = (grad_out_[0], query[0], key[0], value[0])
    gradients = _varlen_attn_backward(*states, cu_seqlens_q, cu_seqlens_k, scale, (-1, 0))
    return *(one[None] for one in gradients), None


def _scaled_mm(self, mat2, scale_a, scale_b, out_dtype, bias=None, **_):
    product = (self.float() * scale_a) @ (mat2.float() * scale_b)
    return (product if bias is None else product + bias).to(out_dtype)


def _mm(self, mat2, out_dtype):
    return self.to(out_dtype) @ mat2.to(out_dtype)


def _mm_into(self, mat2, out_dtype, out):
    return out.copy_(_mm(self, mat2, out_dtype))


def _addmm(self, mat1, mat2, out_dtype, out):
    return out.copy_(self + _mm(mat1, mat2, out_dtype))


def _histc(self, bins=100, min=0, max=0):
    return torch.histc(self.float(), bins, min, max).to(self.dtype)


# By the operator's name. They take its arguments by name.
EMULATED = {"aten::mm.dtype": _mm, "aten::addmm.dtype_out": _addmm, "aten::_scaled_mm": _scaled_mm}
EMULATED |= {"aten::histc": _histc, "aten::_efficient_attention_forward": _efficient_attention}
EMULATED |= {"aten::mm.dtype_out": _mm_into, "aten::_efficient_attention_backward": _efficient_attention_backward}
EMULATED |= {"torch_attn::_varlen_attn": _varlen_attn, "torch_attn::_varlen_attn_backward": _varlen_attn_backward}


def refusals(name, given, capability):
    """What CUDA's kernel would object to."""
    if name in ("mm", "bmm", "addmm", "addmm_"):
        left, right = given.get("mat1", given["self"]), given["mat2"]
        yield from ["the factors differ in dtype"] * (left.dtype != right.dtype)
        yield from ["this GPU has no bf16"] * (left.dtype == torch.bfloat16 and capability < (8, 0))
    elif name == "_scaled_mm":
        left, right, scales = given["self"], given["mat2"], (given["scale_a"], given["scale_b"])
        rules = {
            "this GPU has no FP8": capability >= (8, 9),
            "it takes rows times columns": left.stride(1) == 1 == right.stride(0),
            "the weight's sizes must be multiples of 16": not any(size % 16 for size in right.shape),
            "it takes a scale for each row and column": [x.shape for x in scales]
            == [(len(left), 1), (1, right.shape[1])],
            "the scales must be contiguous fp32": all(x.is_contiguous() and x.dtype == torch.float32 for x in scales),
            "the result must be bf16": given["out_dtype"] == torch.bfloat16,
        }
        yield from (rule for rule, holds in rules.items() if not holds)
    elif name.startswith("_varlen_attn"):
        states, edges = [given[x] for x in ("query", "key", "value")], (given["cu_seq_q"], given["cu_seq_k"])
        rules = {
            "it needs Ampere": capability >= (8, 0),
            "the states must be of one 16-bit dtype": {x.dtype for x in states} in [{dtype} for dtype in _HALVES],
            "each head must be contiguous": all(x.stride(-1) == 1 for x in states),
            "the edges must be int32": all(x.dtype == torch.int32 for x in edges),
            "the edges must end with the states": [int(x[-1]) for x in edges] == [len(x) for x in states[:2]],
            "the longest rows are misstated": [int(x.diff().max()) for x in edges] == [given["max_q"], given["max_k"]],
        }
        yield from (rule for rule, holds in rules.items() if not holds)
    elif name.startswith("_efficient_attention"):
        states, edges = [given[x] for x in ("query", "key", "value")], (given["cu_seqlens_q"], given["cu_seqlens_k"])
        longest = [given["max_seqlen_q"], given["max_seqlen_k"]]
        rules = {
            "rows with edges must be one batch": all(x.dim() == 4 and len(x) == 1 for x in states),
            "it takes no grouped heads": len({x.shape[2] for x in states}) == 1,
            "the states must be of one dtype": len({x.dtype for x in states}) == 1,
            "this GPU has no bf16": states[0].dtype != torch.bfloat16 or capability >= (8, 0),
            "each head must be contiguous and aligned": all(x.stride(3) == 1 and x.stride(2) % 8 == 0 for x in states),
            "the edges must be int32": all(x.dtype == torch.int32 for x in edges),
            "the edges must end with the states": [int(x[-1]) for x in edges] == [x.shape[1] for x in states[:2]],
            "the longest rows are misstated": [int(x.diff().max()) for x in edges] == longest,
            "only the causal mask that ends at the last key is emulated": given["custom_mask_type"] == 2,
            "autograd hands the backward pass no window": not given.get("window_size"),
            "the backward pass needs the forward's logsumexp": "logsumexp" not in given or given["logsumexp"].numel(),
        }
        yield from (rule for rule, holds in rules.items() if not holds)
