"""Reads a diffusers pixel model, with its own noise schedule and pixel scale."""

from typing import Any

import numpy as np

from fmlab.codecs import Pixels
from fmlab.nets import DiffusersNetwork
from fmlab.objectives.methods import Method
from fmlab.paths import Kind, TabulatedVPPath

PREDICTIONS: dict[str, Kind] = {"epsilon": "noise", "sample": "data", "v_prediction": "data"}
# Schedulers whose network takes x = alpha x1 + sigma x0 and an index into the table of betas.
DISCRETE_VP_SCHEDULERS = {
    "DDIMInverseScheduler",
    "DDIMParallelScheduler",
    "DDIMScheduler",
    "DDPMParallelScheduler",
    "DDPMScheduler",
    "DEISMultistepScheduler",
    "DPMSolverMultistepInverseScheduler",
    "DPMSolverMultistepScheduler",
    "DPMSolverSDEScheduler",
    "DPMSolverSinglestepScheduler",
    "EulerAncestralDiscreteScheduler",
    "EulerDiscreteScheduler",
    "HeunDiscreteScheduler",
    "KDPM2AncestralDiscreteScheduler",
    "KDPM2DiscreteScheduler",
    "LMSDiscreteScheduler",
    "PNDMScheduler",
    "RePaintScheduler",
    "SASolverScheduler",
    "UnCLIPScheduler",
    "UniPCMultistepScheduler",
}
MIN_ALPHA_SQUARED = 1e-12  # log alpha must be finite, and a zero-terminal-SNR schedule ends at alpha = 0


def _find_scheduler_problem(config: dict[str, Any]) -> str | None:
    name = config.get("_class_name")
    prediction = config.get("prediction_type", "epsilon")
    if name not in DISCRETE_VP_SCHEDULERS:
        return f"{name} is not a discrete variance-preserving scheduler"
    if "beta_schedule" not in config and config.get("trained_betas") is None:
        return f"its {name} configuration has neither beta_schedule nor trained_betas"
    if config.get("use_flow_sigmas"):
        return "use_flow_sigmas=True replaces the variance-preserving schedule"
    if prediction not in PREDICTIONS:
        return f"prediction_type={prediction!r} is not one of {', '.join(PREDICTIONS)}"
    if config.get("timestep_type") == "continuous" and prediction == "v_prediction":
        return "under timestep_type='continuous' the network takes log sigma, not a timestep index"
    return None


def _find_unet_problem(config: dict[str, Any]) -> str | None:
    channels = config.get("in_channels", 3)
    output_channels = config.get("out_channels", 3)
    embedding = config.get("time_embedding_type", "positional")
    if channels not in (1, 3):
        return f"in_channels={channels}, and pixel models have 1 or 3 channels"
    if output_channels not in (channels, 2 * channels):
        return f"out_channels={output_channels} does not match in_channels={channels}"
    if config.get("class_embed_type") or config.get("num_class_embeds"):
        return "its network needs class labels"
    if embedding != "positional":
        return f"time_embedding_type={embedding!r} does not take the fractional timesteps, down to 0, of an ODE solver"
    if config.get("sample_size") is None:
        return "sample_size=None leaves the image size unknown. Set sample_size in the U-Net's config.json"
    return None


def _load_components(source: str) -> tuple[Any, Any]:
    """The U-Net and a scheduler with its betas. Both configurations are checked before any weights are fetched."""
    try:
        from diffusers import DDPMScheduler, DiffusionPipeline, UNet2DModel
    except ImportError as error:
        raise ImportError(f"Opening {source!r} needs diffusers: pip install diffusers") from error
    try:
        index: Any = DiffusionPipeline.load_config(source)
    except OSError as error:
        raise FileNotFoundError(
            f"{source!r} is neither a run directory nor a diffusers model that can be reached."
        ) from error
    if "vae" in index or "vqvae" in index or index.get("unet", [None, None])[1] != "UNet2DModel":
        raise ValueError(
            f"{source!r} is a {index.get('_class_name')}. Only unconditional pixel models (UNet2DModel) can be "
            "opened: a latent model's flow is not over pixels, so its densities and samples would not be either."
        )

    def load_config(component: Any, subfolder: str) -> tuple[dict[str, Any], str | None]:
        try:
            return component.load_config(source, subfolder=subfolder), subfolder
        except OSError:  # the first pipelines kept every file at the top
            return component.load_config(source), None

    scheduler_config, _ = load_config(DDPMScheduler, "scheduler")
    unet_config, unet_subfolder = load_config(UNet2DModel, "unet")
    problem = _find_scheduler_problem(scheduler_config) or _find_unet_problem(unet_config)
    if problem:
        raise ValueError(f"Cannot load {source!r}: {problem}.")
    try:
        scheduler = DDPMScheduler.from_config(scheduler_config)
    except NotImplementedError as error:
        raise ValueError(
            f"Cannot load {source!r}: beta_schedule={scheduler_config['beta_schedule']!r} is not supported."
        ) from error
    if not ((scheduler.betas > 0) & (scheduler.betas <= 1)).all():
        raise ValueError(f"Cannot load {source!r}: its scheduler has betas outside (0, 1].")
    return UNet2DModel.from_pretrained(source, subfolder=unet_subfolder, low_cpu_mem_usage=False), scheduler


def import_diffusers(source: str) -> tuple[DiffusersNetwork, Method, Pixels]:
    unet, scheduler = _load_components(source)
    prediction = scheduler.config.prediction_type
    alphas_squared = np.cumprod(1 - scheduler.betas.double().numpy())
    path = TabulatedVPPath(alphas_squared[alphas_squared > MIN_ALPHA_SQUARED].tolist())
    config = {name: value for name, value in unet.config.items() if not name.startswith("_")}
    net = DiffusersNetwork(config, path.alphas_squared, prediction == "v_prediction", unet=unet)
    size = unet.config.sample_size
    shape = (unet.config.in_channels, *((size, size) if isinstance(size, int) else size))
    return net, Method(path, PREDICTIONS[prediction]), Pixels(shape, centred=True)
