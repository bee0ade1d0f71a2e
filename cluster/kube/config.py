"""What a manifest is made from: the engine's settings, and where on Kubernetes they run."""

import posixpath
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...protos.errors import StartError
from ..config.ingresses import ingress_replicas
from ..config.parallel import make_parallel_config
from ..config.settings import KEY_VARIABLES, Settings, flag_name
from ..config.tpus import SLICES, Slice, find_slice
from .locations import check_compile_cache, check_model, refuse_password, template_for_pods

# One is restarted, or moved, while the other serves.
MIN_INGRESS_REPLICAS = 2

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DOTTED = (rf"(?=.{{,253}}$){_LABEL}(\.{_LABEL})*", "lower-case letters, digits, '-' and '.'")
_FORMS = {
    # KubeRay adds suffixes to the name, and the results must fit a DNS label.
    "name": (
        rf"(?=[a-z].{{,46}}$){_LABEL}",
        "at most 47 lower-case letters, digits and '-', with a letter first",
    ),
    "namespace": (rf"(?=.{{,63}}$){_LABEL}", "at most 63 lower-case letters, digits and '-'"),
    "secret": _DOTTED,
    "service_account": (_DOTTED[0], f"the name of a Kubernetes service account: {_DOTTED[1]}"),
    "cache_claim": _DOTTED,
    "image": (r"[A-Za-z0-9][A-Za-z0-9._/:@-]*", "the name of an image, like REGISTRY/podserve:TAG"),
    "redis_address": (
        r"(rediss?://)?([A-Za-z0-9._-]+|\[[0-9a-fA-F:]+\]):\d{1,5}",
        "HOST:PORT, with any password under the Secret's key redis-password",
    ),
}


@dataclass(frozen=True)
class ManifestConfig:
    """A field is a flag of `podserve manifest`. Raises StartError for one that cannot work."""

    settings: Settings
    name: str
    image: str
    secret: str
    namespace: str | None = None
    service_account: str | None = None
    cache_claim: str | None = None
    redis_address: str | None = None
    spot: bool = False
    slices: int | None = None

    def __post_init__(self) -> None:
        for field, value in self.settings.given().items():
            for text in value if isinstance(value, list) else [value]:
                refuse_password(flag_name(field), str(text))
        if re.match(r"(\w+://)?[^/]*:[^/]*@(?!sha\d+:)", self.image):
            raise StartError(
                "--image holds a password, which would be in the manifest. Give the pods' service "
                "account an image pull secret."
            )
        for field, (pattern, form) in _FORMS.items():
            value = getattr(self, field)
            if value is not None and not re.fullmatch(pattern, value):
                shown = "" if field == "redis_address" else f" {value!r:.80}"
                raise StartError(f"{flag_name(field)}{shown}: it must be {form}.")
        _check_settings(self.settings)
        check_model("The model", self.settings.model, self.claim_path)
        if self.settings.tokenizer:
            check_model("--tokenizer", self.settings.tokenizer, self.claim_path)
        if self.settings.draft_model:
            check_model("The draft model", self.settings.draft_model, self.claim_path)
        for module in self.settings.lora_modules:
            check_model("--lora-modules", module.path, self.claim_path)
        for path in self.settings.allowed_weights_path:
            # The volume's own folder is allowed too.
            check_model("--allowed-weights-path", posixpath.join(path, "*"), self.claim_path)
        if self.settings.compile_cache:
            check_compile_cache(self.settings.compile_cache, self.claim_path)
        if self.slices is not None and self.settings.replicas != "auto":
            raise StartError(
                "--slices goes with --replicas auto. A number of replicas fixes the slices."
            )

    @property
    def tpu(self) -> Slice:
        return find_slice(self.settings.tpu or "")

    @property
    def slice_count(self) -> int:
        """The most, with autoscaling."""
        return self.slices or self._slices_for(self.settings.replica_range[1])

    @property
    def min_slice_count(self) -> int:
        return self.slices or self._slices_for(self.settings.replica_range[0])

    @property
    def ingress_replicas(self) -> int:
        parallel = make_parallel_config(self.settings)
        wanted = ingress_replicas(self.settings, parallel, self.slice_count)
        return max(wanted, MIN_INGRESS_REPLICAS)

    @property
    def cache_path(self) -> str:
        return self.settings.download_dir or "/cache"

    @property
    def claim_path(self) -> str | None:
        """The one folder that all pods share, and that outlives them."""
        return self.cache_path if self.cache_claim else None

    @cached_property
    def engine_arguments(self) -> dict[str, Any]:
        """The settings that were given, as they must read inside a pod."""
        arguments = {"model": self.settings.model, "tpu": self.tpu.name}
        arguments = arguments | self.settings.given() | arguments
        for name in ("host", "port", "ingress_replicas"):
            arguments.pop(name, None)
        if template := self.settings.chat_template:
            arguments["chat_template"] = template_for_pods(template, self.claim_path)
        if self.claim_path:
            arguments.setdefault("compile_cache", posixpath.join(self.claim_path, "programs"))
        return arguments

    def _slices_for(self, replicas: int) -> int:
        return -(-replicas // make_parallel_config(self.settings).replicas_per_slice)


def _check_settings(settings: Settings) -> None:
    given = settings.model_fields_set
    if settings.tpu is None:
        names = ", ".join(each.name for each in SLICES)
        raise StartError(f"A manifest needs --tpu. Choose from {names}.")
    parallel, tpu = make_parallel_config(settings), find_slice(settings.tpu)
    chips = parallel.workers_per_replica * parallel.chips_per_worker
    if settings.autoscales and tpu.hosts > 1 and chips < tpu.chips:
        raise StartError(
            f"Autoscaling needs a replica to fill a slice of several hosts, and one takes {chips} "
            f"of the {tpu.chips} chips of {tpu.name}: Ray's autoscaler would remove idle hosts, "
            "and with them the slice. Choose a smaller --tpu, or use --replicas."
        )
    if "model" not in given:
        raise StartError("A manifest needs MODEL: a hub name, or a URL such as gs://BUCKET/model.")
    if settings.revision and re.match(r"/|(?!hf:)\w+://", settings.model):
        raise StartError(f"--revision applies to a hub name, and {settings.model} is none.")
    for flag in (flag_name(field) for field in KEY_VARIABLES if getattr(settings, field)):
        raise StartError(
            f"{flag} would put the key into the manifest. Store it under the key {flag[2:]} of "
            "the Secret that --secret names."
        )
    if settings.ray_address:
        raise StartError("A manifest makes a Ray cluster of its own. Leave out --ray-address.")
    if "host" in given and settings.host != "0.0.0.0":
        raise StartError(f"--host {settings.host}: a pod must listen on 0.0.0.0. Leave it out.")
    if settings.port < 1024 or settings.port in (6379, 8080, 8265, 10001, 52365):
        raise StartError(
            f"--port {settings.port} needs root, or is one of Ray's own. Use another, such as 8000."
        )
    if settings.ingress_replicas and settings.ingress_replicas < MIN_INGRESS_REPLICAS:
        raise StartError(
            f"--ingress-replicas {settings.ingress_replicas} would let one pod's loss end the "
            f"service. Use {MIN_INGRESS_REPLICAS} or more."
        )
    folder = settings.download_dir
    if folder and not re.fullmatch(r"(?!/dev/)(/[\w-][\w.-]*)+/?", folder):
        raise StartError(
            f"--download-dir {folder!r:.80} is where the cache volume is mounted, so it must be a "
            "plain absolute path outside /dev, such as /cache."
        )
