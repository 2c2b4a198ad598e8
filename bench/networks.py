"""The corpus's networks that no package provides."""

from __future__ import annotations

from itertools import pairwise

from torch import Tensor, nn

DEPTHWISE = 0  # In place of a Conv's input channels.


class Normed(nn.Sequential):
    """A Conv that keeps the map's size, its BatchNorm, and an activation if one is given."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, *after: nn.Module
    ) -> None:
        groups = 1 if inputs else outputs
        conv = nn.Conv2d(inputs or outputs, outputs, kernel, stride, kernel // 2, 1, groups, False)
        super().__init__(conv, nn.BatchNorm2d(outputs), *after)


class Shortcut(nn.Module):
    """The layers' result plus that of a side path, which by default is the input itself."""

    def __init__(self, *layers: nn.Module, side: nn.Module | None = None) -> None:
        super().__init__()
        self.main, self.side = nn.Sequential(*layers), side or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x) + self.side(x)


def _pooled_classifier(pool: nn.Module, features: int, classes: int) -> list[nn.Module]:
    return [pool, nn.Flatten(), nn.Linear(features, classes)]


def iresnet18() -> nn.Module:
    """ArcFace's embedder: a BatchNorm opens each block, and a Gemm reads the whole last map."""
    net = nn.Sequential(Normed(3, 64, 3, 1, nn.PReLU(64)))
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    for index, (before, after) in enumerate(pairwise(widths)):
        stride = 2 - index % 2
        block = Shortcut(
            nn.BatchNorm2d(before),
            Normed(before, after, 3, 1, nn.PReLU(after)),
            Normed(after, after, 3, stride),
            side=Normed(before, after, 1, 2) if stride == 2 else None,
        )
        net.append(block)
    head = [nn.BatchNorm2d(512), nn.Flatten(), nn.Linear(512 * 7 * 7, 512), nn.BatchNorm1d(512)]
    return net.extend(head)


def _bottleneck(before: int, inner: int, after: int, stride: int) -> list[nn.Module]:
    return [
        Normed(before, inner, 1, 1, nn.PReLU(inner)),
        Normed(DEPTHWISE, inner, 3, stride, nn.PReLU(inner)),
        Normed(inner, after),
    ]


def mobilefacenet9() -> nn.Module:
    """MobileFaceNet for 144x144 faces, whose last depthwise kernel is 9x9."""
    net = nn.Sequential(
        Normed(3, 64, 3, 2, nn.PReLU(64)), Normed(DEPTHWISE, 64, 3, 1, nn.PReLU(64))
    )
    for before, inner, after, blocks in ((64, 128, 64, 4), (64, 256, 128, 6), (128, 512, 128, 2)):
        net.extend(_bottleneck(before, inner, after, 2))
        net.extend(Shortcut(*_bottleneck(after, 2 * after, after, 1)) for _ in range(blocks))
    net.append(Normed(128, 512, 1, 1, nn.PReLU(512)))
    net.extend([nn.Conv2d(512, 512, 9, groups=512, bias=False), nn.BatchNorm2d(512)])
    return net.extend([nn.Flatten(), nn.Linear(512, 128, bias=False), nn.BatchNorm1d(128)])


def replk_small() -> nn.Module:
    """A small RepLKNet as it is trained: each large kernel has a 5x5 one beside it."""
    net = nn.Sequential(Normed(3, 32, 3, 2, nn.ReLU()))
    for before, width, kernel in ((32, 32, 31), (32, 64, 29), (64, 128, 27), (128, 256, 13)):
        large = Shortcut(Normed(DEPTHWISE, width, kernel), side=Normed(DEPTHWISE, width, 5))
        mixing = [Normed(width, width, 1, 1, nn.ReLU()), large, nn.ReLU(), Normed(width, width)]
        feeding = [Normed(width, 4 * width, 1, 1, nn.GELU()), Normed(4 * width, width)]
        net.append(Normed(before, width, 1, 1, nn.ReLU()))
        net.append(Normed(DEPTHWISE, width, 3, 2, nn.ReLU()))
        net.extend(Shortcut(nn.BatchNorm2d(width), *layers) for layers in (mixing, feeding))
    return net.extend(_pooled_classifier(nn.AdaptiveAvgPool2d(1), 256, 1000))


class Crnn(nn.Module):
    """Reads a line of text: four Convs, then an LSTM and a GRU that each run both ways."""

    def __init__(self) -> None:
        super().__init__()
        widths, pools = (1, 32, 64, 128, 128), ((2, 2), (2, 2), (2, 1), (4, 1))
        self.convs = nn.Sequential()
        for before, after, pool in zip(widths, widths[1:], pools):
            self.convs.append(Normed(before, after, 3, 1, nn.ReLU(), nn.MaxPool2d(pool)))
        self.recurrent = nn.ModuleList(
            [nn.LSTM(128, 96, bidirectional=True), nn.GRU(192, 96, bidirectional=True)]
        )
        self.letters = nn.Sequential(nn.Linear(192, 37), nn.LogSoftmax(2))

    def forward(self, x: Tensor) -> Tensor:
        steps = self.convs(x).squeeze(2).permute(2, 0, 1)
        for layer in self.recurrent:
            steps, _ = layer(steps)
        return self.letters(steps)


class Chomp(nn.Module):
    """Cuts off the last steps, which makes a Conv that pads both ends causal."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :, : -self.steps]


def _causal(dilation: int) -> list[nn.Module]:
    conv = nn.Conv1d(64, 64, 3, padding=2 * dilation, dilation=dilation)
    return [conv, Chomp(2 * dilation), nn.BatchNorm1d(64), nn.ReLU()]


def tcn() -> nn.Module:
    """A temporal convolutional network with dilations from 1 to 64."""
    net = nn.Sequential(nn.Conv1d(40, 64, 1))
    net.extend(Shortcut(*_causal(1 << level), *_causal(1 << level)) for level in range(7))
    return net.extend(_pooled_classifier(nn.AdaptiveAvgPool1d(1), 64, 12))
