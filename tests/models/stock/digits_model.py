import torch


class Digits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(1, 4, 5, stride=3)
        self.classifier = torch.nn.Linear(4 * 8 * 8, 10)

    def forward(self, images):
        return self.classifier(self.convolution(images).relu().flatten(1))
