"""`inspect swap-graph`: grouping prompts by which of them can exchange a component's activation unnoticed."""

import json
import random
import re
from collections import Counter
from typing import Any

import networkx as nx
import numpy as np
import torch
from sklearn.metrics import adjusted_rand_score
from torch import Tensor

from lakemill.errors import UsageError
from lakemill.progress import progress
from lakemill_serving.interpret.activations import in_chunks, logits, resume, run
from lakemill_serving.interpret.examples import ExampleSource, read_examples
from lakemill_serving.interpret.network import Network
from lakemill_serving.interpret.report import Grid, InspectReport, ReportPart
from lakemill_serving.interpret.sentences import NAMES, generate
from lakemill_serving.interpret.subject import ModelSource, Subject, open_subject
from lakemill_serving.loading import ConfigSource

_FEWEST_PROMPTS, _MOST_PROMPTS, _GENERATED = 8, 500, 64
_SHUFFLES = 200
_BANDWIDTH_QUANTILE = 0.25
_ROUNDING = 1e-9  # a KL divergence that float32 arithmetic alone can cause


class FeatureScore(ReportPart):
    values: list[str]  # for each prompt
    adjusted_rand_index: float
    shuffled_mean: float  # the control: the same score with the values dealt to the prompts at random
    shuffled_95th_percentile: float


class SwapGraph(InspectReport):
    _template = "swap_graph.html"

    component: str
    position: int
    prompts: list[str]
    divergences: Grid  # [i][j]: the KL divergence from prompt i's output, when it takes prompt j's activation
    bandwidth: float
    weights: Grid
    communities: list[int]  # for each prompt; 0 is the largest
    modularity: float
    features: dict[str, FeatureScore]  # best first

    def _layout(self) -> Grid:
        """A place for each prompt in the unit square."""
        places = nx.spring_layout(nx.from_numpy_array(np.array(self.weights)), k=2 / len(self.prompts) ** 0.5, seed=0)
        points = np.array(list(places.values()))
        return ((points - points.min(0)) / np.ptp(points, axis=0).clip(min=1e-9)).tolist()

    def _commonest_first(self, feature: str) -> list[str]:
        """List a feature's values by frequency, like the communities, so that matching groups share a colour."""
        return [value for value, _ in Counter(self.features[feature].values).most_common()]

    def __str__(self) -> str:
        lines = [
            f"{self.component}: {max(self.communities) + 1} communities among {len(self.prompts)} prompts. "
            "Adjusted Rand index (shuffled: mean, 95th percentile):"
        ]
        for name, score in self.features.items():
            control = f"{score.shuffled_mean:+.3f}, {score.shuffled_95th_percentile:+.3f}"
            lines.append(f"  {name:<18} {score.adjusted_rand_index:+.3f} ({control})")
        return "\n".join(lines)


@torch.no_grad()
def swap_graph(
    model: ModelSource,
    component: str,
    *,
    prompts: ExampleSource | None = None,
    position: int = -1,
    seed: int = 0,
    config: ConfigSource = None,
) -> SwapGraph:
    """The swap graph of a head ("9.9") or an MLP ("mlp9"), at one token `position` of each prompt.

    Each of `prompts` has a `prompt`, and its other fields are its features. The default is indirect-object sentences.
    """
    texts, features = _prompts_and_features(_sentences(seed) if prompts is None else prompts)
    subject = open_subject(model, config)
    layer, head = _component(subject, component)
    sequences = [subject.encode(text, f"Prompt {number}") for number, text in enumerate(texts, 1)]
    if not -(shortest := min(map(len, sequences))) <= position < shortest:
        raise UsageError(f"The shortest prompt has no position {position}. Use {-shortest} to {shortest - 1}.")
    divergences = _divergences(subject.network, sequences, layer, head, position).numpy()
    felt = divergences[divergences > _ROUNDING]
    if not felt.size:
        raise UsageError(
            f"Swapping {component} at position {position} changes no output of {subject.name}, so there is no graph. "
            "Choose another component or position, or prompts that differ before that position."
        )
    bandwidth = float(np.quantile(felt, _BANDWIDTH_QUANTILE))
    kernel = np.exp(-0.5 * (divergences / bandwidth) ** 2)
    weights = (kernel + kernel.T) / 2
    np.fill_diagonal(weights, 0)
    graph = nx.from_numpy_array(weights)
    groups = sorted(nx.community.louvain_communities(graph, seed=seed), key=lambda group: (-len(group), min(group)))
    community = {node: number for number, group in enumerate(groups) for node in group}
    communities = [community[node] for node in range(len(texts))]
    scores = {name: _score(values, communities, seed) for name, values in features.items()}
    explained = any(score.adjusted_rand_index > score.shuffled_95th_percentile for score in scores.values())
    return SwapGraph(
        model=subject.name,
        warnings=[] if explained else ["No feature matches these communities better than it does when shuffled."],
        component=f"MLP {layer}" if head is None else f"Head {layer}.{head}",
        position=position,
        prompts=texts,
        divergences=divergences.tolist(),
        bandwidth=bandwidth,
        weights=weights.tolist(),
        communities=communities,
        modularity=nx.community.modularity(graph, groups),
        features=dict(sorted(scores.items(), key=lambda item: -item[1].adjusted_rand_index)),
    )


def _sentences(seed: int) -> list[dict[str, Any]]:
    # Few names, so that each is shared by enough prompts to form a community.
    return [
        {
            "prompt": sentence.text,
            "object_name": sentence.indirect_object,
            "subject_name": sentence.subject,
            "object_position": "first" if sentence.object_first else "second",
            "template": sentence.template,
            "place": sentence.place,
        }
        for sentence in generate(_GENERATED, NAMES[:5], random.Random(seed))
    ]


def _prompts_and_features(source: ExampleSource) -> tuple[list[str], dict[str, list[str]]]:
    examples = read_examples(source)
    texts = [example.text("prompt") for example in examples]
    if not _FEWEST_PROMPTS <= len(examples) <= _MOST_PROMPTS:
        raise UsageError(
            f"There are {len(examples):,} prompts, and a swap graph compares every pair. "
            f"Give {_FEWEST_PROMPTS} to {_MOST_PROMPTS}."
        )
    names = dict.fromkeys(name for example in examples for name in example.fields if name != "prompt")
    if not names:
        raise UsageError('The prompts have no features to score the communities against. Add a field beside "prompt".')
    values = {name: [example.value(name) for example in examples] for name in names}
    return texts, {
        str(name): [value if isinstance(value, str) else json.dumps(value, default=str) for value in column]
        for name, column in values.items()
    }


def _component(subject: Subject, name: str) -> tuple[int, int | None]:
    """Parse a component's name into its layer and its head, which is None for an MLP."""
    if not str(name).lower().startswith("mlp"):
        return subject.head(name)
    match = re.fullmatch(r"mlp[ .]?([0-9]{1,6})", name.lower())
    if not match or int(match[1]) >= subject.network.layers:
        raise UsageError(f"{subject.name} has no MLP {name!r}. Use mlp0 to mlp{subject.network.layers - 1}.")
    return int(match[1]), None


def _divergences(network: Network, sequences: list[list[int]], layer: int, head: int | None, position: int) -> Tensor:
    caches, outputs, rows = [], [], []
    with progress("Swapping", 2 * len(sequences)) as report:
        for ids in sequences:
            cache = run(network, torch.tensor([ids]), keep=("resid", "k", "v", "z", "mid", "mlp"))
            if head is None:
                outputs.append(cache["mlp", layer][0, position].clone())
            else:
                outputs.append(network.head_outputs(layer, cache["z", layer][0, position])[head])
            caches.append(cache.from_layer(layer))
            report(len(caches))
        written = torch.stack(outputs)  # [prompt, width]
        for index, cache in enumerate(caches):
            changes = written.new_zeros(len(written), 1, cache.length - position % cache.length, written.shape[1])
            changes[:, 0, 0] = written - written[index]
            streams = [
                resume(network, cache, "resid", layer + 1, changes[chunk])
                if head is None
                else resume(network, cache, "mid", layer, changes[chunk])
                for chunk in in_chunks(len(changes), changes.shape[2])
            ]
            swapped = logits(network, torch.cat(streams)[:, 0]).double().log_softmax(-1)
            own = swapped[index]
            rows.append(((own - swapped) @ own.exp()).clamp(min=0))
            report(len(caches) + len(rows))
    return torch.stack(rows)


def _score(values: list[str], communities: list[int], seed: int) -> FeatureScore:
    rng = np.random.default_rng(abs(seed))
    codes = np.unique(values, return_inverse=True)[1]
    shuffled = [adjusted_rand_score(rng.permutation(codes), communities) for _ in range(_SHUFFLES)]
    return FeatureScore(
        values=values,
        adjusted_rand_index=adjusted_rand_score(codes, communities),
        shuffled_mean=float(np.mean(shuffled)),
        shuffled_95th_percentile=float(np.quantile(shuffled, 0.95)),
    )
