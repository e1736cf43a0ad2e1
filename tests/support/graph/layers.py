"""Layers, operations and losses that users' models are made of, and random compositions of them."""

import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Apply(nn.Module):
    """Scales and shifts its input by parameters, so that gradients pass through the function and its modules."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)
        self.scale, self.shift = nn.Parameter(torch.tensor(1.1)), nn.Parameter(torch.tensor(0.1))

    def forward(self, x):
        if x.is_floating_point():
            return self.function(x * self.scale + self.shift * x.cos(), *self.parts)
        return self.function(x, *self.parts) * self.scale + self.shift


def layer(module):
    return Apply(lambda x, part: part(x), module)


def first(module):
    return Apply(lambda x, part: part(x)[0], module)


def _assignments(x):
    y = torch.zeros(3, 5, 6)
    row = y[1]
    y[:, 1:, ::2] = x[..., :3]
    y[0] += x[1, 2]
    y.transpose(0, 2)[1].mul_(2)
    y[x.sum(1, keepdim=True).expand(3, 5, 6) > 1] = 0.5
    y[torch.tensor([2, 0]), :, torch.tensor([-1, 3])] = x[:2, 0, :5]
    return y + row


def _unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


def _attention(x, attention):
    padding = torch.tensor([[False] * 4, [False, False, True, True], [False] * 4])
    return torch.cat(attention(x, x.flip(1), x, key_padding_mask=padding), -1)


def _causal(x, encoder):
    return encoder(x, nn.Transformer.generate_square_subsequent_mask(4))


def _whole_numbers(x):
    n = (x.detach() * 7).long()
    mixed = n // 3 + n % -4 + torch.fmod(n, 3) + n.div(-2, rounding_mode="trunc") + n**2 + (n & 5 ^ ~n | 1) + n // -1
    return x * mixed.to(torch.int32).cumsum(1) / 100


def _encoder_layer(**settings):
    return nn.TransformerEncoderLayer(6, 2, 8, batch_first=True, **settings)


ROWS, LINES, IMAGES, VOLUMES = (5, 6), (3, 4, 6), (2, 4, 7, 6), (2, 2, 4, 5, 6)
ACTIVATIONS = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Sigmoid),
    *(nn.Tanh, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid, nn.LogSigmoid, nn.Tanhshrink),
)

# For each name: the shape of the input (whole numbers if it is a list), and a function that builds the module.
LAYERS = {
    **{kind.__name__: (ROWS, lambda kind=kind: layer(kind())) for kind in ACTIVATIONS},
    "activations in place": (
        LINES,
        lambda: layer(
            nn.Sequential(
                *(
                    part
                    for kind in (nn.ReLU, nn.ELU, nn.SiLU, nn.ReLU6)
                    for part in (nn.Linear(6, 6), kind(inplace=True))
                ),
                nn.Linear(6, 6),
                nn.LeakyReLU(0.2, inplace=True),
            )
        ),
    ),
    "gates": (ROWS, lambda: Apply(lambda x: F.glu(F.gelu(x, approximate="tanh")).softmax(0) + x.log_softmax(1)[:, :3])),
    "conv1d": (LINES, lambda: layer(nn.Conv1d(4, 6, 2, stride=2, padding=3, dilation=2, groups=2))),
    "conv2d": (IMAGES, lambda: layer(nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2))),
    "conv2d same": (IMAGES, lambda: layer(nn.Conv2d(4, 3, 3, padding="same", padding_mode="circular", bias=False))),
    "conv2d depthwise": (IMAGES, lambda: layer(nn.Conv2d(4, 4, 3, 2, 1, groups=4))),
    "conv3d": (VOLUMES, lambda: layer(nn.Conv3d(2, 4, (2, 3, 2), (1, 2, 3), 1))),
    "transposed conv1d": (LINES, lambda: layer(nn.ConvTranspose1d(4, 4, 3, 3, 2, 2, groups=4))),
    "transposed conv2d": (IMAGES, lambda: layer(nn.ConvTranspose2d(4, 6, 3, 2, 1, (1, 0), groups=2, dilation=(1, 2)))),
    "transposed conv3d": (VOLUMES, lambda: layer(nn.ConvTranspose3d(2, 3, 2, 2))),
    "max pool1d": (LINES, lambda: layer(nn.MaxPool1d(2, 1, dilation=2))),
    "max pool2d": (IMAGES, lambda: layer(nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1, ceil_mode=True)))),
    "max pool3d": (VOLUMES, lambda: layer(nn.MaxPool3d((2, 2, 3)))),
    "max unpool": (IMAGES, lambda: Apply(_unpooled)),
    "average pool1d": (LINES, lambda: layer(nn.AvgPool1d(3, 2, 1))),
    "average pool2d": (IMAGES, lambda: layer(nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False))),
    "average pool3d": (VOLUMES, lambda: layer(nn.AvgPool3d(3, 2, 1, ceil_mode=True))),
    "adaptive pool1d": (LINES, lambda: Apply(lambda x: F.adaptive_avg_pool1d(x, 4) * F.adaptive_max_pool1d(x, 4))),
    "adaptive pool2d": (IMAGES, lambda: Apply(lambda x: F.adaptive_avg_pool2d(x, 3) * F.adaptive_max_pool2d(x, 3))),
    "adaptive pool3d": (VOLUMES, lambda: Apply(lambda x: F.adaptive_avg_pool3d(x, 3) * F.adaptive_max_pool3d(x, 1))),
    "global pool, channels last": (IMAGES, lambda: Apply(lambda x: F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1))),
    "batch norm": (ROWS, lambda: layer(nn.Sequential(nn.BatchNorm1d(6), nn.Tanh(), nn.BatchNorm1d(6, affine=False)))),
    "batch norm 3d": (VOLUMES, lambda: layer(nn.BatchNorm3d(2, momentum=0.3))),
    "batch norm, evaluating": (IMAGES, lambda: layer(nn.BatchNorm2d(4).eval())),
    "layer norm": (LINES, lambda: layer(nn.Sequential(nn.LayerNorm([4, 6]), nn.RMSNorm(6)))),
    "group norm": (IMAGES, lambda: layer(nn.GroupNorm(2, 4))),
    "instance norm": (IMAGES, lambda: layer(nn.InstanceNorm2d(4, affine=True, track_running_stats=True))),
    "local response norm": (IMAGES, lambda: layer(nn.LocalResponseNorm(2, alpha=1))),
    "weight norm": (ROWS, lambda: layer(nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)))),
    "spectral norm": (ROWS, lambda: layer(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)))),
    "dropout": (IMAGES, lambda: layer(nn.Sequential(nn.Dropout(0.3), nn.Dropout2d(0.2), nn.AlphaDropout(0.1)))),
    "noise": (ROWS, lambda: Apply(lambda x: x[torch.randperm(5)] * torch.randn_like(x) + torch.randint(3, (6,)))),
    "gumbel softmax": (ROWS, lambda: Apply(lambda x: F.gumbel_softmax(x, hard=True) * x)),
    "embedding": ([3, 4], lambda: layer(nn.Embedding(5, 3, padding_idx=0))),
    "embedding bag": ([3, 4], lambda: layer(nn.EmbeddingBag(5, 3, padding_idx=1))),
    "one hot": ([3, 4], lambda: Apply(lambda x: F.one_hot(x, 5))),
    "lstm": (LINES, lambda: first(nn.LSTM(6, 3, 2, batch_first=True, dropout=0.2, bidirectional=True))),
    "gru": (LINES, lambda: first(nn.GRU(6, 3))),
    "rnn": (LINES, lambda: first(nn.RNN(6, 3))),
    "cells": (ROWS, lambda: Apply(lambda x, a, b: b(*a(x)), nn.LSTMCell(6, 3), nn.GRUCell(3, 3))),
    "attention": (LINES, lambda: Apply(_attention, nn.MultiheadAttention(6, 2, 0.1, batch_first=True))),
    "causal attention": (IMAGES, lambda: Apply(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True))),
    "transformer layer": (LINES, lambda: layer(_encoder_layer())),
    "transformer": (LINES, lambda: Apply(_causal, nn.TransformerEncoder(_encoder_layer(activation="gelu"), 1))),
    "bilinear": (ROWS, lambda: Apply(lambda x, part: part(x, x[:, :2]), nn.Bilinear(6, 2, 3))),
    "padding": (
        IMAGES,
        lambda: layer(
            nn.Sequential(
                nn.ReflectionPad2d((2, 1, 0, 3)),
                nn.ReplicationPad2d((1, 0, 2, 2)),
                nn.ConstantPad2d((1, -2, 0, 1), 0.5),
            )
        ),
    ),
    "nearest": (IMAGES, lambda: Apply(lambda x: F.interpolate(F.interpolate(x, None, 1.7), 5, mode="nearest-exact"))),
    "linear resize": (LINES, lambda: layer(nn.Upsample(9, mode="linear", align_corners=True))),
    "bilinear resize": (IMAGES, lambda: layer(nn.Upsample(scale_factor=(1.5, 0.7), mode="bilinear"))),
    "bicubic resize": (IMAGES, lambda: layer(nn.Upsample((4, 9), mode="bicubic"))),
    "trilinear resize": (VOLUMES, lambda: layer(nn.Upsample(scale_factor=2, mode="trilinear"))),
    "shuffles": (IMAGES, lambda: layer(nn.Sequential(nn.ChannelShuffle(2), nn.PixelShuffle(2)))),
    "patches": (IMAGES, lambda: layer(nn.Sequential(nn.Unfold(2), nn.Tanh(), nn.Fold((7, 6), 2)))),
    "windows": (LINES, lambda: Apply(lambda x: x.unfold(2, 3, 1).diagonal(1, 1, 2))),
    "shapes": (LINES, lambda: Apply(lambda x: torch.stack(x.roll(1, 2).chunk(2, 1)).repeat(2, 1, 1, 2).mT.tril())),
    "indexing": (LINES, lambda: Apply(lambda x: x[:, [0, -1], [2, 3]] + x[[0, 0, 1], :, [1, 1, 2]][:, 1::2])),
    "gather": (ROWS, lambda: Apply(lambda x: x.gather(1, x.argsort(1)[:3, :2]).sum() * x.index_select(0, x.argmin(0)))),
    "scatter": (
        ROWS,
        lambda: Apply(lambda x: x.scatter_add(0, x.argmax(0)[None, :4], x[:1, :4]).index_add(0, x.argmax(0)[:5], x)),
    ),
    "assignments": (LINES, lambda: Apply(_assignments)),
    "statistics": (LINES, lambda: Apply(lambda x: x.std(1) + x.var(1, False) * x.logsumexp(1) + x.cumsum(2).mean(1))),
    "extremes": (LINES, lambda: Apply(lambda x: x.max(1)[0] * x.amin(1) + x.topk(2, 1)[0].sum(1) + x.max() + x.min())),
    "medians": (LINES, lambda: Apply(lambda x: x.median(1)[0] * x.kthvalue(3, 1)[0] + x.median())),
    "products": (ROWS, lambda: Apply(lambda x: torch.einsum("ab,cb->ac", x, x) @ (x @ x[0]) + x[1] @ x[2])),
    "distances": (ROWS, lambda: Apply(lambda x: F.normalize(x) * F.cosine_similarity(x, x.flip(0))[:, None])),
    "pairwise distances": (ROWS, lambda: Apply(lambda x: torch.cdist(x, x[:2]) + torch.cdist(x, x[2:4].cos(), 1))),
    "shrinking": (ROWS, lambda: Apply(lambda x: F.hardshrink(x) + F.softshrink(x) + F.threshold(x, 0.1, 2))),
    "distributions": (ROWS, lambda: Apply(lambda x: (normal := Normal(x, x.exp())).log_prob(2 * normal.rsample()))),
    "checkpoint": (ROWS, lambda: Apply(lambda x: checkpoint(torch.tanh, x, use_reentrant=False))),
    "masks": (ROWS, lambda: Apply(lambda x: x.masked_fill((x > 1) | ~(x > -1).all(0), 2).clamp(-0.5, 1.5))),
    "functions": (
        ROWS,
        lambda: Apply(lambda x: x.abs().log1p().sqrt() ** 1.5 + x.erf() + x.atan2(x.exp()) + x.floor()),
    ),
    "whole numbers": (ROWS, lambda: Apply(_whole_numbers)),
    "double precision": (ROWS, lambda: Apply(lambda x, part: F.gelu(part(x.double())), nn.Linear(6, 2).double())),
}

_WEIGHTS = torch.tensor([0.5, 1, 2, 1, 3, 1])

# Of scores of shape (5, 6), and five labels.
LOSSES = {
    "weighted": lambda s, y: F.cross_entropy(s, y, _WEIGHTS, ignore_index=2, label_smoothing=0.1),
    "soft labels": lambda s, y: F.cross_entropy(s, F.one_hot(y, 6) * 0.9),
    "pixels": lambda s, y: F.cross_entropy(s[..., None, None].expand(5, 6, 2, 2), y[:, None, None].expand(5, 2, 2)),
    "regression": lambda s, y: sum(f(s[:, 0], y / 3) for f in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)),
    "binary": lambda s, y: F.binary_cross_entropy(s[:, 0].sigmoid(), y / 5),
    "binary logits": lambda s, y: F.binary_cross_entropy_with_logits(s, F.one_hot(y, 6).float(), pos_weight=_WEIGHTS),
    "divergence": lambda s, y: F.kl_div(s.log_softmax(1), s.detach().flip(0).softmax(1), reduction="batchmean"),
    "poisson": lambda s, y: F.poisson_nll_loss(s[:, 0], y.float()),
    "gaussian": lambda s, y: nn.GaussianNLLLoss()(s[:, 0], y / 3, s[:, 1].exp()),
    "triplets": lambda s, y: F.triplet_margin_loss(s, s.flip(0), s.roll(1, 0)),
}


def example(shape):
    return torch.randint(5, shape) if isinstance(shape, list) else torch.randn(shape)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def random_classifier(rng):
    """A module with three classes, and its inputs' shape. `rng` is a `random.Random`."""
    rank = rng.choice([1, 2, 2, 3])
    shape = (rng.choice([2, 4]), *(rng.randint(5, 7 if rank == 3 else 10) for _ in range(rank)))
    model, x = nn.Sequential(), torch.zeros(2, *shape)
    for _ in range(rng.randint(2, 4)):
        model.extend([_random_block(rng, x.shape[1], x.shape[2:]), rng.choice(ACTIVATIONS)()])
        x = model[-2].eval()(x)
    model.append(getattr(nn, f"BatchNorm{rank}d")(x.shape[1]))
    width = x.shape[1]
    if rng.random() < 0.5:
        kinds = (nn.LSTM, nn.GRU)
        mixer = rng.choice([*(first(kind(width, width, batch_first=True)) for kind in kinds), _attending(width)])
        model.append(Apply(lambda x, part: part(x.flatten(2).mT[:, :3]), mixer))
    model.append(nn.Flatten())
    return model.append(nn.Linear(model.eval()(torch.zeros(2, *shape)).shape[1], 3)).train(), shape


def _attending(width):
    return nn.TransformerEncoderLayer(width, 2, 4, batch_first=True)


def _random_block(rng, channels, sides):
    def kind(name):
        return getattr(nn, f"{name}{len(sides)}d")

    kernel, stride = rng.randint(1, min(3, *sides)), rng.randint(1, 2)
    padding, width, groups = rng.randint(0, kernel // 2), rng.choice([4, 6]), rng.choice([1, 2])
    dilation = 2 if min(sides) > 4 and rng.random() < 0.4 else 1
    ceil_mode, extra = rng.random() < 0.5, rng.randrange(stride)
    return rng.choice(
        [
            lambda: kind("Conv")(channels, width, kernel, stride, padding, dilation, groups),
            lambda: kind("Conv")(channels, channels, kernel, stride, padding, dilation, channels),
            lambda: kind("ConvTranspose")(channels, width, kernel, stride, 0, extra, groups, True, dilation),
            lambda: Residual(kind("Conv")(channels, channels, 3, padding=1, bias=False), kind("BatchNorm")(channels)),
            lambda: kind("MaxPool")(kernel, stride, padding, dilation, ceil_mode=ceil_mode),
            lambda: kind("AvgPool")(kernel, stride, padding, ceil_mode, rng.random() < 0.5),
            lambda: kind(rng.choice(["AdaptiveAvgPool", "AdaptiveMaxPool"]))(rng.randint(2, 4)),
            lambda: nn.Upsample(4, mode=rng.choice(["nearest", ("linear", "bilinear", "trilinear")[len(sides) - 1]])),
            lambda: kind("ReplicationPad")(1),
            lambda: nn.GroupNorm(groups, channels),
            lambda: nn.LayerNorm([channels, *sides]),
            lambda: nn.Dropout(0.2),
        ]
    )()
