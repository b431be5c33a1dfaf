"""The benchmark's models. Those from Hugging Face are built from a configuration, so nothing is downloaded."""

import torch
import torch.nn.functional as F
from torch import nn


def mlp(inputs, hidden, outputs, activation=nn.ReLU):
    return nn.Sequential(
        nn.Linear(inputs, hidden), activation(), nn.Linear(hidden, hidden), activation(), nn.Linear(hidden, outputs)
    )


def actor_critic():
    return nn.ModuleDict({"actor": mlp(8, 64, 4, nn.Tanh), "critic": mlp(8, 64, 1, nn.Tanh)})


class Residual(nn.Sequential):
    def __init__(self, width, hidden):
        super().__init__(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, x):
        return x + super().forward(x)


def residual_mlp():
    return nn.Sequential(nn.Linear(128, 512), *(Residual(512, 2048) for _ in range(3)), nn.Linear(512, 10))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = Residual(width, 4 * width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.mlp(x + self.out(mixed.transpose(1, 2).flatten(2)))


class GPT(nn.Module):
    def __init__(self, vocabulary=1000, length=64, width=128, heads=4, layers=4):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.randn(length, width) * 0.02)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens) + self.positions[: tokens.shape[1]]))


def convolution(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def classifier(width):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)


def cnn():
    sizes = (3, 32, 3, 1), (32, 32, 3, 2), (32, 64, 3, 1), (64, 64, 3, 2)
    return nn.Sequential(*(layer for size in sizes for layer in (*convolution(*size), nn.ReLU())), *classifier(64))


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *convolution(inputs, outputs, 3, stride), nn.ReLU(), *convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Sequential(*(convolution(inputs, outputs, 1, stride) if stride > 1 else ()))

    def forward(self, x):
        return F.relu(self.body(x) + self.shortcut(x))


def resnet18():
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    stem = (*convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    return nn.Sequential(*stem, *map(BasicBlock, widths, widths[1:]), *classifier(512))


class Recurrent(nn.Module):
    def __init__(self, vocabulary=2000, width=256):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens):
        return self.head(self.lstm(self.tokens(tokens))[0])


class Recommender(nn.Module):
    def __init__(self, fields=8, rows=50_000, width=32):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(fields))
        self.top = mlp(fields * width, 256, 2)

    def forward(self, ids):
        return self.top(torch.cat([table(column) for table, column in zip(self.tables, ids.unbind(1))], dim=1))


def bert():
    import transformers

    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=8000, **sizes))


def gpt2(width=256, layers=4):
    import transformers

    sizes = {"n_embd": width, "n_layer": layers, "n_head": width // 64, "n_positions": 128}
    config = transformers.GPT2Config(vocab_size=8000, bos_token_id=0, eos_token_id=0, use_cache=False, **sizes)
    return transformers.GPT2LMHeadModel(config)


def lora():
    import peft

    config = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return peft.get_peft_model(gpt2(width=512), config)
