"""The maps of the public clips, which two chapters score."""

from collections.abc import Sequence
from pathlib import Path

from surprise_ppl.data import write_netcdf
from surprise_ppl.vision import surprise_maps
from surprise_ppl.vision.scene import Dinov2, Scene, SceneNoSurprise, SceneShannon, Shared


def cached_maps(data: Path, folder: Path, models: Sequence[str]) -> dict[str, dict[str, Path]]:
    """Each model's file for each clip in `data`. Those that `folder` lacks are made."""
    videos = sorted(data.glob("*.avi"))
    files = {model: {video.stem: folder / model / f"{video.stem}.nc" for video in videos} for model in models}
    network = Shared(Dinov2())  # computed once for the three models that use it
    sharing = {kind.name: kind(network) for kind in (Scene, SceneShannon, SceneNoSurprise)}
    for video in videos:
        if missing := [model for model in models if not files[model][video.stem].exists()]:
            print(f"Mapping {video.name} with {len(missing)} models")
            maps = surprise_maps(video, [sharing.get(model, model) for model in missing])
            for model in missing:
                (folder / model).mkdir(parents=True, exist_ok=True)
                write_netcdf(
                    maps.sel(model=model, drop=True).to_dataset(name=model), files[model][video.stem]
                )
    return files
