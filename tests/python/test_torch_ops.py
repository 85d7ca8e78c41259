"""Each op that from_torch takes, against PyTorch at its kinks, ties and extremes."""

import numpy as np
import torch
from exporting import ExportCase, Function
from torch.nn import functional as F

TINY = [0, 1e-8, -1e-8, 1e-4, -1e-4]
KINKS = [0.5, -0.5, 1, -1, 1.5, 2, 2.5, -2.5, 3, -3, 6, 0.3]
LARGE = [15, -15, 20, 25, -25, 80, -80, 200, -200]
ANY = TINY + KINKS + LARGE
PROBABILITIES = [0, 1e-30, 1e-8, 1e-3, 0.1, 0.5, 0.9, 1 - 2**-23, 1]


def named(owner, names):
    return {name: getattr(owner, name) for name in names.split()}


UNARY = {
    **named(
        torch, "abs neg exp expm1 log log1p sqrt rsqrt sin cos tanh sigmoid erf sign sgn square reciprocal"
    ),
    **named(torch, "floor ceil round trunc frac deg2rad sinc nan_to_num logit"),
    **named(torch, "tan atan asin acos sinh cosh asinh acosh atanh erfc log2 exp2"),
    **named(torch.special, "entr ndtr"),
    **named(F, "relu relu6 hardtanh hardswish hardsigmoid hardshrink softshrink tanhshrink leaky_relu"),
    **named(F, "elu selu celu gelu silu mish softplus softsign logsigmoid"),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus_beta": lambda x: F.softplus(x, 3),
    "celu_alpha": lambda x: F.celu(x, 2.5),
    "threshold": lambda x: F.threshold(x, 0.5, 2),
    "clamp": lambda x: x.clamp(-1, 0.5),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(0),
    "clamp_crossed": lambda x: x.clamp(1, 0),
    "logit_eps": lambda x: torch.logit(x, 0.125),
    "cube": lambda x: x**3,
    "root": lambda x: x**0.5,
    "power_zero": lambda x: x**0,
    "two_to": lambda x: 2 ** (x / 2),
    "in_place": lambda x: F.hardtanh(F.leaky_relu(x * 1, 0.5, True) * 1, inplace=True),
}
BINARY = {
    **named(torch, "maximum minimum logaddexp xlogy pow div atan2 hypot copysign fmax remainder fmod"),
    **named(torch, "logical_xor logical_and logical_or isclose"),
    **named(torch.special, "xlog1py"),
    "clamp_below": lambda a, b: a.clamp(min=b),
    "clamp_above": lambda a, b: a.clamp_max(b),
    "clamp_between": lambda a, b: a.clamp(b, b.abs()),
    "lerp": lambda a, b: torch.lerp(a, b, 0.75),
    "prelu": lambda a, b: F.prelu(a[None], b)[0],
    "glu": lambda a, b: F.glu(torch.stack([a, b]), 0)[0],
    **{
        name: lambda a, b, loss=loss: loss(a, b, reduction="none")
        for name, loss in named(
            F, "l1_loss mse_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss"
        ).items()
    },
    "smooth_l1_sharp": lambda a, b: F.smooth_l1_loss(a, b, reduction="none", beta=0.0),
    "soft_margin": lambda a, b: F.soft_margin_loss(a, b.detach().sign(), reduction="none"),
    "hinge": lambda a, b: F.hinge_embedding_loss(a, b.detach().sign(), reduction="none"),
    "ranking": lambda a, b: F.margin_ranking_loss(a, b, torch.ones_like(a), reduction="none"),
    "gaussian": lambda a, b: F.gaussian_nll_loss(a, b, 0.5, reduction="none"),
}
AGAINST_PROBABILITIES = {
    "with_logits": lambda a, b: F.binary_cross_entropy_with_logits(a, b, reduction="none"),
    "weighted": lambda a, b: F.binary_cross_entropy_with_logits(
        a, b, torch.tensor([0.5]), reduction="none", pos_weight=torch.tensor([3.0])
    ),
}
ON_PROBABILITIES = {
    "binary_cross_entropy": lambda a, b: F.binary_cross_entropy(a, b, reduction="none"),
    "summed": lambda a, b: F.binary_cross_entropy(a, b, torch.tensor([2.0]), reduction="sum"),
}
ROWS = [[0, 0, 0, 0], [1, 1, 1, 1], [2, -2, 2, -2], [0, 3, 0, 3], [80, -80, 0, 80], [1e-10, 0, 0, -1e-10]]
ON_ROWS = {
    **{
        name: lambda x, op=op: op(x, -1)
        for name, op in named(torch, "amax amin std var logsumexp softmax log_softmax cumsum nansum").items()
    },
    "max_dim": lambda x: x.max(1).values,
    "min_dim": lambda x: x.min(0).values,
    "max_all": lambda x: x.max() + x.min(),
    "norm": lambda x: x.norm(dim=-1),
    "norm_1": lambda x: x.norm(1, dim=-1),
    "norm_of_all": lambda x: x[0].norm() + torch.linalg.matrix_norm(x[:1]),
    "normalize": lambda x: F.normalize(x),
    "cosine": lambda x: F.cosine_similarity(x, x.flip(0)),
    "pairwise": lambda x: F.pairwise_distance(x, x.detach()),
    "cdist": lambda x: torch.cdist(x[:5], x[:3]),
    "cdist_of_many": lambda x: torch.cdist(x[:4].repeat(7, 1), x[:3]),
    "renorm": lambda x: torch.renorm(x, 2, 0, 3),
    "layer_norm": lambda x: F.layer_norm(x, [4]),
    "rms_norm": lambda x: F.rms_norm(x, [4], eps=1e-6),
    "softmin": lambda x: F.softmin(x, -1),
    "nll": lambda x: F.nll_loss(x, torch.tensor([0, 1, -100, 3, 2, 1])),
    "multilabel": lambda x: F.multilabel_soft_margin_loss(x, torch.ones_like(x), reduction="none"),
    "triplet": lambda x: F.triplet_margin_loss(x, x.flip(0), x.flip(1), reduction="none"),
    "argmin": lambda x: x.argmin(-1) + x.argmax(-1),
    "any_all": lambda x: x.any(-1).long() + x.all(-1) + x.count_nonzero(-1),
    "triangles": lambda x: x.tril() + x.triu(1).roll(1, 1),
}
# Differences of nearly equal numbers, in PyTorch too.
CANCELLING = ["grad.of_cosine", "grad.of_with_logits", "grad.of_weighted", "grad.of_sinc"]


def pairs(first, second):
    return torch.cartesian_prod(torch.tensor(first), torch.tensor(second)).T


class SpecialValues(ExportCase):
    def sweep(self, table, *operands):
        """Each op has parameters of its own. An element may be as PyTorch has it in either precision."""

        def everything(self, x):
            results = {name: op(*self.get_parameter(f"of_{name}")) for name, op in table.items()}
            terms = [y.float() * torch.linspace(1, 2, y.numel()).view(y.shape) for y in results.values()]
            return results | {"loss": sum(term.sum() for term in terms) * x}

        module = Function(everything, **{f"of_{name}": torch.stack(operands) for name in table})
        got = self.compiled(module, torch.ones(())).run(np.float32(1), grads=True)
        wanted = []
        for dtype in (torch.float32, torch.float64):
            module.to(dtype).zero_grad()
            results = module(1)
            results.pop("loss").backward()
            results |= {f"grad.{name}": p.grad for name, p in module.named_parameters()}
            wanted.append(
                {n: np.zeros(()) if x is None else x.detach().double().numpy() for n, x in results.items()}
            )
        for name, exact in wanted[1].items():
            has_no_gradient = np.isnan(wanted[0][name]) & name.startswith("grad.")
            slack = 1e-7 if name in CANCELLING else 1e-30
            as_single, as_double = (
                np.isclose(got[name], want, rtol=2e-4, atol=slack, equal_nan=True)
                for want in (wanted[0][name], exact)
            )
            wrong = ~(has_no_gradient | as_single | as_double)
            with self.subTest(name):
                self.assertFalse(wrong.any(), f"{got[name][wrong]} at {np.argwhere(wrong).tolist()}")

    def test_unary(self):
        self.sweep(UNARY, torch.tensor(ANY))

    def test_binary(self):
        self.sweep(BINARY, *pairs([0, 1e-8, 0.5, 1, -1, 2, -30, 100], [0, 0.5, 1, -1, 2, -30, 100]))

    def test_binary_cross_entropy(self):
        self.sweep(AGAINST_PROBABILITIES, *pairs(ANY, [0, 0.25, 1]))
        self.sweep(ON_PROBABILITIES, *pairs(PROBABILITIES, [0, 0.25, 1]))

    def test_reductions(self):
        self.sweep(ON_ROWS, torch.tensor(ROWS))
