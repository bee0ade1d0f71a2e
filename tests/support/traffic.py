"""Random requests for a simulation, with every feature that the scheduler has to mind."""

from podserve.protos.engine_state_pb2 import LoraAdapter
from podserve.protos.scheduler_pb2 import Image
from tests.support.simulation import Simulation
from tests.support.standin_model import BROKEN_FILES, BROKEN_GRAMMAR, IMAGE_TOKEN, VOCABULARY


def adapter(name: str, files=b"") -> LoraAdapter:
    return LoraAdapter(digest=name.encode(), name=name, files=files)


def with_images(simulation: Simulation, *parts) -> dict:
    """The fields of a request whose parts are lists of tokens, or (digest, number of tiles)."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, list):
            prompt += part
            continue
        images.append(Image(digest=part[0]))
        for _ in range(part[1]):
            images[-1].tile_starts.append(len(prompt))
            prompt += [IMAGE_TOKEN] * simulation.config.shapes.tokens_per_tile
    return {"prompt": prompt, "images": images}


def submit_random(simulation: Simulation) -> None:
    random, shapes = simulation.random, simulation.config.shapes
    limit = shapes.max_model_len

    def text(most: int) -> list[int]:
        return [random.randrange(VOCABULARY) for _ in range(random.randint(0, most))]

    def picture() -> tuple[bytes, int]:
        name = random.randrange(8)
        return bytes([name]), 1 + name % (shapes.num_cached_tiles - 1)

    parts = [list(range(random.randrange(3), 40))[: random.choice([0, 8, 17, 40])]]
    while shapes.num_cached_tiles and random.random() < 0.4:
        parts += [picture(), text(random.choice([0, 3]))]
    if shapes.bidirectional_tiles:
        parts.append([7])
    fields = with_images(simulation, *parts, text(random.choice([0, 6, limit // 2])))
    if simulation.clients and random.random() < 0.25:
        # The next turn of a conversation, or the same request again.
        earlier = random.choice(simulation.clients[-40:])
        prompt = [*earlier.request.prompt, *random.choice([[], earlier.tokens]), *text(2)]
        fields = {"prompt": prompt, "images": earlier.request.images}
    if not 0 < len(fields["prompt"]) < limit:
        fields = {"prompt": [7, *text(limit - 2)]}

    sampling = {"seed": random.randrange(3), "stop_tokens": text(random.choice([0, 1, 20]))}
    for chance, name, value in [
        (0.2, "min_tokens", random.randrange(10)),
        (0.2, "logprobs", 0),
        (0.15, "prompt_logprobs", 0),
        (0.1, "logit_bias", {random.randrange(9): 1}),
        (0.1, "grammar", "some"),
        (0.02, "grammar", BROKEN_GRAMMAR),
    ]:
        if random.random() < chance:
            sampling[name] = value
    if shapes.max_loras and random.random() < 0.7:
        name = random.choice("aaabbbcdefg")
        fields["lora"] = adapter(name, BROKEN_FILES if name == "g" else b"")
    room = limit - len(fields["prompt"])
    simulation.submit(
        max_tokens=min(room, random.choice([0, 1, 2, 10, 30, 30, room])),
        ingress=random.randrange(len(simulation.ingresses)),
        n=random.choice([1] * 14 + [3, 7]),
        priority=random.choice([0, 0, 0, 0, -1, 5]),
        cache_salt=random.choice([b"", b"", b"", b"other"]),
        sampling=sampling,
        **fields,
    )
