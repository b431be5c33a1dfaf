"""Workloads whose models and optimizers come from other projects' packages. Nothing is downloaded.

Dropout is off, so that every recipe's losses can be held to the plain loop's.
"""

from functools import partial

import numpy as np
import peft
import pytorch_optimizer
import schedulefree
import timm
import timm.optim
import torch
import torch.nn.functional as F
import torchmetrics
import transformers
from torch import nn
from torchvision.ops import MLP

from .workloads import Workload, causal, cross_entropy, labelled, text

VOCABULARY = 2000


def llama():
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))


def checkpointed_lora():
    model = llama()
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))


def t5():
    sizes = {"d_model": 128, "d_ff": 256, "d_kv": 32, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(
        vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, use_cache=False, **sizes
    )
    return transformers.T5ForConditionalGeneration(config)


def distilbert():
    sizes = {"dim": 128, "hidden_dim": 512, "n_layers": 2, "n_heads": 4, "num_labels": 10}
    rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    model = transformers.DistilBertForSequenceClassification(
        transformers.DistilBertConfig(vocab_size=VOCABULARY, **sizes, **rates)
    )
    model.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)
    return model


def guarded_and_measured(model, tokens, labels):
    output = model(input_ids=tokens, labels=labels)
    if torch.isnan(output.loss):
        raise FloatingPointError
    model.accuracy.update(output.logits.detach(), labels)
    return output.loss


def mixed_up(model, x, y):
    share = float(np.random.beta(0.8, 0.8))
    logits = model(share * x + (1 - share) * x.flip(0))
    return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y.flip(0))


def speech():
    return timm.models.MlpMixer(29, (64, 40), 1, (1, 40), num_blocks=2, embed_dim=128, global_pool="")


def connectionist(model, frames, letters, lengths):
    scores = model(frames).log_softmax(2).transpose(0, 1)
    return F.ctc_loss(scores, letters, torch.full_like(lengths, len(scores)), lengths)


def utterances(rows=16):
    return torch.randn(rows, 1, 64, 40), torch.randint(1, 29, (rows, 12)), torch.randint(6, 13, (rows,))


def burgers(model, points):
    points = points.detach().requires_grad_()
    height = model(points)[:, 0]
    (slopes,) = torch.autograd.grad(height.sum(), points, create_graph=True)
    (curvatures,) = torch.autograd.grad(slopes[:, 0].sum(), points, create_graph=True)
    residual = slopes[:, 1] + height * slopes[:, 0] - 0.01 * curvatures[:, 0]
    start = model(points.detach() * torch.tensor([1.0, 0.0]))[:, 0] + torch.sin(torch.pi * points[:, 0].detach())
    return residual.square().mean() + start.square().mean()


def critic(model, real, fake, shares):
    between = torch.lerp(real, fake, shares).requires_grad_()
    (slopes,) = torch.autograd.grad(model(between).sum(), between, create_graph=True)
    return model(fake).mean() - model(real).mean() + 10 * (slopes.norm(dim=1) - 1).square().mean()


def graph(nodes=2000, edges=16_000):
    return torch.randn(nodes, 64), torch.randint(nodes, (2, edges)), torch.randint(10, (nodes,))


def nodes(model, features, edges, labels):
    return F.cross_entropy(model(features, edges), labels)


class MessagePassing(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.layers = nn.ModuleList(MLP(2 * width, [width, size]) for size in (width, width, 10))

    def forward(self, features, edges):
        senders, receivers = edges
        for layer in self.layers:
            gathered = torch.zeros_like(features).index_add_(0, receivers, features[senders])
            features = layer(torch.cat([features, gathered / 8], dim=1))
        return features


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.gru = nn.Embedding(VOCABULARY, 64), nn.GRU(64, 128, batch_first=True, bidirectional=True)
        self.head = MLP(256, [64, 10])

    def forward(self, tokens):
        return self.head(self.gru(self.tokens(tokens))[0])


def without_a_schedule(params, lr):
    optimizer = schedulefree.AdamWScheduleFree(params, lr)
    optimizer.train()
    return optimizer


def sentences(*label_shape):
    return lambda: (torch.randint(VOCABULARY, (16, 32)), torch.randint(10, (16, *label_shape)))


def vision(name, **options):
    return partial(timm.create_model, name, num_classes=10, **options)


TOKENS = text(VOCABULARY, 8, 64, tensors=1)
WORKLOADS = {
    "physics": Workload(
        partial(MLP, 2, [64, 64, 64, 1], activation_layer=nn.Tanh), lambda: (torch.rand(512, 2),), burgers
    ),
    "critic": Workload(
        partial(MLP, 128, [256, 256, 1], activation_layer=nn.SiLU),
        lambda: (torch.randn(64, 128) + 1, torch.randn(64, 128), torch.rand(64, 1)),
        critic,
        optimizer=pytorch_optimizer.AdaBelief,
    ),
    "tabular": Workload(
        partial(MLP, 50, [256, 256, 256, 10], norm_layer=nn.LayerNorm),
        labelled(128, 50),
        optimizer=pytorch_optimizer.Adan,
    ),
    "gru": Workload(Tagger, sentences(32), optimizer=without_a_schedule),
    "graph": Workload(MessagePassing, graph, nodes, batches=32),
    "ctc": Workload(speech, utterances, connectionist, optimizer=timm.optim.NAdamW, breaks=True),
    "distilbert": Workload(
        distilbert, sentences(), guarded_and_measured, optimizer=pytorch_optimizer.Lion, breaks=True
    ),
    "llama": Workload(llama, TOKENS, causal, optimizer=pytorch_optimizer.AdEMAMix),
    "checkpointed-lora": Workload(checkpointed_lora, TOKENS, causal),
    "t5": Workload(
        t5, TOKENS, causal, optimizer=partial(transformers.Adafactor, relative_step=False, scale_parameter=False)
    ),
    "vit": Workload(
        vision("vit_tiny_patch16_224", img_size=32, patch_size=4, depth=3),
        labelled(16, 3, 32, 32),
        mixed_up,
        optimizer=timm.optim.Lamb,
        breaks=True,
        retraces=True,
    ),
    "mobilenet": Workload(
        vision("mobilenetv3_small_050"), labelled(16, 3, 64, 64), cross_entropy, optimizer=timm.optim.RMSpropTF
    ),
}
