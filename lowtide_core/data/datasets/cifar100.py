"""CIFAR-100 (Krizhevsky, "Learning Multiple Layers of Features from Tiny Images", 2009), with its fine labels."""

from lowtide_core.data.readers.cifar import Cifar

SOURCE = Cifar(
    classes=100,
    sha256="58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    folder="cifar-100-binary",
    train=["train.bin"],
    test="test.bin",
    label_bytes=2,
).source
