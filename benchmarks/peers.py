"""The peers' side of the speed benchmarks, each set up as its own documentation does it."""

import copy
from itertools import islice

import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

NORMALISE = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def lightly_views(size, **options):
    from lightly.transforms.byol_transform import BYOLTransform, BYOLView1Transform, BYOLView2Transform

    return BYOLTransform(BYOLView1Transform(size, **options), BYOLView2Transform(size, **options))


def resnet18():
    net = torchvision.models.resnet18()
    net.fc = nn.Identity()
    return net


class Trainer:
    """A DataLoader over an ImageFolder, and the usual loop."""

    def __init__(self, network, transform, folder, channels_last=False, bfloat16=False, device="cpu"):
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.network, self.device = network.to(device, memory_format=self.layout), device
        self.images, self.bfloat16 = ImageFolder(folder, transform), bfloat16
        self.optimiser = torch.optim.SGD([p for p in network.parameters() if p.requires_grad], 0.06, momentum=0.9)

    def sent(self, images):
        return images.to(self.device, memory_format=self.layout, non_blocking=True)

    def epoch(self, batch_size, workers, steps=None):
        """Returns how many images it trained on."""
        pinned = self.device == "cuda"
        loader = DataLoader(
            self.images, batch_size, shuffle=True, drop_last=True, num_workers=workers, pin_memory=pinned
        )
        count = 0
        for images, labels in islice(loader, steps):
            with torch.autocast(self.device, torch.bfloat16, enabled=self.bfloat16):
                loss = self.loss(images, labels.to(self.device))
            loss.backward()
            self.optimiser.step()
            self.optimiser.zero_grad()
            count += len(labels)
        return count


class LightlyBYOL(Trainer):
    def __init__(self, folder, size, **options):
        from lightly.loss import NegativeCosineSimilarity
        from lightly.models.modules import BYOLPredictionHead, BYOLProjectionHead
        from lightly.models.utils import update_momentum

        self.distance, self.follow = NegativeCosineSimilarity(), update_momentum
        online = nn.Sequential(resnet18(), BYOLProjectionHead(512, 1024, 256))
        parts = [online, BYOLPredictionHead(256, 1024, 256), copy.deepcopy(online).requires_grad_(False)]
        super().__init__(nn.ModuleList(parts), lightly_views(size), folder, **options)

    def loss(self, views, labels):
        online, predictor, target = self.network
        self.follow(online, target, 0.996)
        first, second = map(self.sent, views)
        return sum(self.distance(predictor(online(a)), target(b)) for a, b in ((first, second), (second, first))) / 2


def mlp(width):
    return nn.Sequential(nn.Linear(width, 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Linear(1024, 256, bias=False))


class PlainBYOL(LightlyBYOL):
    """The same from torchvision alone, for machines without lightly."""

    def __init__(self, folder, size, **options):
        def view(blur, solarise):
            return transforms.Compose(
                [
                    transforms.RandomResizedCrop(size),
                    transforms.RandomHorizontalFlip(),
                    transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                    transforms.RandomGrayscale(0.2),
                    transforms.RandomApply([transforms.GaussianBlur(size // 20 * 2 + 1)], blur),
                    transforms.RandomSolarize(128, solarise),
                    transforms.ToTensor(),
                    NORMALISE,
                ]
            )

        views, online = (view(1, 0), view(0.1, 0.2)), nn.Sequential(resnet18(), mlp(512))
        parts = nn.ModuleList([online, mlp(256), copy.deepcopy(online).requires_grad_(False)])
        Trainer.__init__(self, parts, lambda image: [each(image) for each in views], folder, **options)

    def distance(self, predictions, targets):
        return -F.cosine_similarity(predictions, targets).mean()

    @torch.no_grad()
    def follow(self, online, target, momentum):
        for ours, theirs in zip(online.parameters(), target.parameters(), strict=True):
            theirs.lerp_(ours, 1 - momentum)


class PlainSupervised(Trainer):
    def __init__(self, folder, size, **options):
        steps = [
            transforms.RandomResizedCrop(size),
            transforms.ColorJitter(0.4, 0.4, 0.4),
            transforms.RandomHorizontalFlip(),
        ]
        network = nn.Sequential(resnet18(), mlp(512), nn.Linear(256, 100))
        super().__init__(network, transforms.Compose([*steps, transforms.ToTensor(), NORMALISE]), folder, **options)

    def loss(self, images, labels):
        return F.cross_entropy(self.network(self.sent(images)), labels)


class TransformersDINOv2:
    def __init__(self, folder, bfloat16=False):
        from transformers import AutoImageProcessor, AutoModel

        processor = AutoImageProcessor.from_pretrained("facebook/dinov2-small")
        self.model, self.bfloat16 = AutoModel.from_pretrained("facebook/dinov2-small").eval(), bfloat16
        self.images = ImageFolder(folder, lambda image: processor(image, return_tensors="pt")["pixel_values"][0])

    def epoch(self, batch_size, workers, steps=None):
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=self.bfloat16):
            loader = islice(DataLoader(self.images, batch_size, num_workers=workers), steps)
            return sum(len(self.model(images).pooler_output) for images, _ in loader)


class Reading:
    def __init__(self, folder):
        self.images = ImageFolder(folder, transforms.Compose([transforms.Resize((224, 224)), transforms.PILToTensor()]))

    def epoch(self, batch_size, workers):
        return sum(len(images) for images, _ in DataLoader(self.images, batch_size, num_workers=workers))
