"""from_torch keeps each way of stopping or changing a gradient, or refuses it by name."""

import torch
from exporting import ExportCase, Function
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def ways(table):
    """One module, in which each way has a parameter of its name."""

    def total(self, x):
        return sum((way(x, self.get_parameter(name)) * x).sin().sum() for name, way in table.items())

    return Function(total, **{name: torch.randn(4) for name in table})


def within(block):
    def way(x, w):
        with block():
            stopped = (x * w).tanh()
            view = w[None].mT.T
        return stopped * w + view

    return way


def decorated(decorator):
    return lambda x, w: decorator(torch.tanh)(x * w).clone() * w


def detached_in_place(x, w):
    h = x * w
    before = h * 2
    h.detach_()
    return before + h * w


def enabled_again(x, w):
    with torch.no_grad():
        h = x * w
        with torch.enable_grad():
            return h * w


def switched_off_and_on(x, w):
    torch.set_grad_enabled(False)
    h = x * w
    torch.set_grad_enabled(True)
    return h * w


def frozen_for_a_while(x, w):
    w.requires_grad_(False)
    h = x * w
    w.requires_grad = True
    return h * w


def given_back(x, w):
    h = x * w
    with torch.no_grad():
        same = h.contiguous()
    return same


def clamped_unseen(x, w):
    h = x * w
    with torch.no_grad():
        h[:, 1:].clamp_(-0.1, 0.1)
        h += w
    return h * w


def changed_through_data(x, w):
    h = x + w
    h.data.mul_(3)
    h.detach()[:, 0] = 1
    return h * w


def given_new_data(x, w):
    h = x + w
    h.data = h.data.sign()
    return h * w


def filled_afterwards(x, w):
    with torch.no_grad():
        h = x * w
    h[:, :2] = w[:2]
    return h


STOPS = {
    "detach": lambda x, w: w * w.detach() + torch.detach(w * x),
    "dot_data": lambda x, w: w * w.data + (w * x).data,
    "detached_in_place": detached_in_place,
    "no_grad": within(torch.no_grad),
    "grad_disabled": within(lambda: torch.set_grad_enabled(False)),
    "no_grad_decorator": decorated(torch.no_grad()),
    "inference_decorator": decorated(torch.inference_mode()),
    "enabled_again": enabled_again,
    "switched_off_and_on": switched_off_and_on,
    "frozen_for_a_while": frozen_for_a_while,
    "given_back": given_back,
    "clamped_unseen": clamped_unseen,
    "changed_through_data": changed_through_data,
    "given_new_data": given_new_data,
    "filled_afterwards": filled_afterwards,
    "new_leaf": lambda x, w: (x * w).detach().requires_grad_() * w,
    "new_tensor": lambda x, w: torch.tensor(x * w) * w + x.new_tensor(w),
    "through_integers": lambda x, w: (x * w * 3).long() * w,
    "rounded": lambda x, w: w + ((w * 3).round() - w).detach(),
    "checkpoint": lambda x, w: checkpoint(lambda h: h.tanh() * w, x * w, use_reentrant=False),
    "reentrant": lambda x, w: checkpoint(lambda h: h.tanh() * w, x * w, use_reentrant=True),
    "reentrant_on_data": lambda x, w: checkpoint(lambda h: h.tanh() * w, x, use_reentrant=True) * w,
}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return g.neg() * ctx.strength, None


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        g = g.clone()
        g[x.abs() > 1] = 0
        return g


class Clip(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, g: g.clamp(-0.2, 0.2) / g.norm())


class Several(torch.autograd.Function):
    @staticmethod
    def forward(x, w):
        return (x * w).exp(), x.argmax(-1), w.sum(), x > 0

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(*inputs, outputs[0])
        ctx.mark_non_differentiable(outputs[1])

    @staticmethod
    def backward(ctx, g, _, total, __):
        x, w, y = ctx.saved_tensors
        return (g * w if ctx.needs_input_grad[0] else None), 2 * g * y * x + total


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    backward = staticmethod(lambda ctx, g: g * 5)


class Surrogate(Sign):
    @staticmethod
    def backward(ctx, g):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            y = x.sin() * x
        return torch.autograd.grad(y, x, g)[0]


class Crossed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x * 2, x.sum(1)))
    backward = staticmethod(lambda ctx, g, total: g * total[:, None])


def crossed(x, w):
    y, total = Crossed.apply(x * w)
    return y * total[:, None]


def inner_gradient(x, w):
    h = x * w
    return torch.autograd.grad((h * h * h).sum(), h)[0] * w


def several(x, w):
    y, place, total, _ = Several.apply(x + w, w)
    return y * total + place[:, None]


def dirty(x, w):
    h = x + w
    Doubled.apply(h)
    return h


bound_earlier = Sign.apply
FUNCTIONS = {
    "reverse": lambda x, w: Reverse.apply(x * w, 0.3),
    "reversed_twice": lambda x, w: Reverse.apply(Reverse.apply(w, 2.0), 3.0) + Reverse.apply(w, 0.5) * x,
    "sign": lambda x, w: bound_earlier(x * w) * w,
    "clip": lambda x, w: Clip.apply(Clip.apply(x * w).tanh()),
    "several": several,
    "dirty": dirty,
    "surrogate": lambda x, w: Surrogate.apply(x * w),
    "inner_gradient": inner_gradient,
    "on_data": lambda x, w: Sign.apply(x) * w,
    "without_gradients": decorated(lambda _: torch.no_grad()(Sign.apply)),
}


def vq_vae(self, x):
    z, codes = self.encoder(x), self.codebook.weight
    nearest = torch.cdist(z, codes).argmin(1, keepdim=True)
    quantized = z.new_zeros(z.shape[0], len(codes)).scatter_(1, nearest, 1) @ codes
    losses = F.mse_loss(quantized, z.detach()) + 0.25 * F.mse_loss(z, self.codebook(nearest[:, 0]).detach())
    return F.mse_loss(self.decoder(z + (quantized - z).detach()), x) + losses


def simsiam(self, x):
    first, second = self.encoder(x), self.encoder(x.flip(1))
    pairs = ((first, second), (second, first))
    return -sum(F.cosine_similarity(self.predictor(a), b.detach()).mean() for a, b in pairs) / 2


def adversarial(self, x):
    features = self.encoder(x).relu()
    domain = self.critic(Reverse.apply(features, 0.7))
    return features.square().mean() + F.binary_cross_entropy_with_logits(domain, x[:, :1].sigmoid())


class Models(ExportCase):
    def check(self, module, **flags):
        self.expect_gradients(module, torch.randn(7, 4), torch.randn(3, 4), **flags)

    def test_each_way_of_stopping_a_gradient(self):
        self.check(ways(STOPS), check=True)

    def test_custom_functions(self):
        self.check(ways(FUNCTIONS), check=True)

    def test_a_backward_that_mixes_examples_on_two_ranks(self):
        self.check(ways({name: FUNCTIONS[name] for name in ("clip", "several")}), fsdp=2, recompute="all")

    def test_several_results_for_each_example_in_micro_batches(self):
        self.check(ways({"w": crossed}), micro_batches=2)

    def test_vq_vae(self):
        parts = {"encoder": nn.Linear(4, 3), "codebook": nn.Embedding(5, 3), "decoder": nn.Linear(3, 4)}
        self.expect_gradients(Function(vq_vae, **parts), torch.randn(30, 4), torch.randn(3, 4))

    def test_simsiam(self):
        self.check(Function(simsiam, encoder=nn.Linear(4, 6), predictor=nn.Linear(6, 6)))

    def test_gradient_reversal_in_micro_batches(self):
        self.check(Function(adversarial, encoder=nn.Linear(4, 6), critic=nn.Linear(6, 1)), micro_batches=2)

    def test_the_callers_grad_mode_is_not_the_modules(self):
        for block in (torch.no_grad, torch.inference_mode):
            module = Function(lambda self, x: (x * self.w * self.w.detach()).sum(), w=[2.0, 3.0])
            with block():
                model = self.compiled(module, torch.ones(2, 2), check=True)
            self.assertEqual(model.run(torch.ones(2, 2), grads=True)["grad.w"].tolist(), [4, 6])

    def test_forward_hooks_and_parameters_in_lists(self):
        module = Function(
            lambda self, x: (self.layer(x) * self.listed[0]).sum(), layer=nn.Linear(4, 4), w=torch.randn(4)
        )
        module.listed = [module.w]
        module.layer.register_forward_hook(lambda _, x, y: y * y.detach())
        self.check(module, check=True)

    def test_a_parameter_that_stays_switched_off_is_frozen(self):
        module = Function(
            lambda self, x: (x * self.a * self.a.requires_grad_(False) * self.b).sum(), a=2.0, b=3.0
        )
        self.assertEqual(self.compiled(module, torch.ones(2, 2), check=True).trainable, ["b"])
        self.assertTrue(module.a.requires_grad)


class Refusals(ExportCase):
    def refuses(self, way, pattern):
        self.expect_refusal(ways({"w": way}), torch.randn(2, 4), pattern)

    def test_hooks(self):
        def quarter(*_):
            pass

        self.refuses(
            lambda x, w: (x * w).register_hook(quarter), r"hook .*quarter, on a tensor, at .*gradients.py:\d+"
        )
        self.refuses(lambda x, w: (x * w).grad_fn.register_prehook(quarter), "grad_fn.register_prehook")
        for register, owner in [
            (lambda m: m.weight.register_hook, "parameter '0.weight'"),
            (lambda m: m.bias.register_post_accumulate_grad_hook, "parameter '0.bias'"),
            (lambda m: m.register_full_backward_hook, "module '0'"),
            (lambda m: m.register_full_backward_pre_hook, "module '0'"),
            (lambda m: nn.modules.module.register_module_full_backward_hook, "every module"),
        ]:
            module = nn.Sequential(nn.Linear(4, 2))
            with register(module[0])(quarter):
                self.expect_refusal(module, torch.randn(2, 4), f"quarter, on .*{owner}")

    def test_a_backward_that_cannot_be_traced(self):
        for backward in (lambda ctx, g: g if g.sum() > 0 else -g, lambda ctx, g: torch.from_numpy(g.numpy())):
            odd = type("Odd", (Clip,), {"backward": staticmethod(backward)})
            self.refuses(
                lambda x, w, odd=odd: odd.apply(x * w), "the backward of Odd, which cannot be traced"
            )
        odd = type("Odd", (Clip,), {"backward": staticmethod(lambda ctx, g: g.lgamma())})
        self.refuses(lambda x, w: odd.apply(x * w), "lgamma")

    def test_changes_to_parameters_and_buffers(self):
        self.refuses(lambda x, w: w.data.clamp_(0, 1) * w, "a change to w")
        self.refuses(lambda x, w: torch.no_grad()(w.mul_)(2), "a change to w")
        self.refuses(lambda x, w: setattr(w, "data", w.data.sign()), r"a change to w\.data")
        self.refuses(lambda x, w: (x * w).detach().add_(w), "into a detached tensor")

    def test_a_change_to_what_the_backward_pass_reads(self):
        def new_data(x, w):
            h = x + w
            y = h * h
            h.data = h.data.sign()
            return y

        self.refuses(lambda x, w: (x * w).tanh().data.round_(), "that the backward pass reads")
        self.refuses(new_data, "that the backward pass reads")

    def test_embeddings_that_change_their_gradient_or_table(self):
        ids = torch.tensor([[0, 1], [1, 1]])
        self.expect_refusal(nn.Embedding(3, 2, scale_grad_by_freq=True), ids, "scale_grad_by_freq")
        self.expect_refusal(nn.Embedding(3, 2, max_norm=0.1), ids, "renorm")
