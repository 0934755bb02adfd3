"""The output of `pipeline recipes` and `pipeline summary`."""

from functools import cache
from pathlib import Path

from pipeline.config.descriptor import load_descriptor
from pipeline.config.params import RECIPES_DIRECTORY, Params, load_params
from pipeline.config.recipe import load_recipe
from pipeline.config.recipe_input import load_recipe_input
from pipeline.config.validation import suggest_choice
from pipeline.data.directory.listing import list_directory
from pipeline.data.manifest import PublishedManifest
from pipeline.data.source import DataSource
from pipeline.utils.errors import PipelineError


def format_recipe_list() -> str:
    """Return one line per recipe, with its name and description."""
    paths_by_name = _list_recipe_files()
    name_width = max(map(len, paths_by_name), default=0)
    return "\n".join(
        f"{name:{name_width}}  {_read_description(path)}" for name, path in paths_by_name.items()
    )


def format_recipe_summary(recipe_name: str | None, class_count: int | None) -> str:
    """Return a table of a recipe's layers. params.yaml determines any argument that is None."""
    from pipeline.stages.preprocess import select_recipe

    params = load_params()
    # Opened only on demand, because listing a large directory is slow.
    get_source = cache(lambda: _open_data_source(params))

    # The overrides in params.yaml apply only to the recipe that params.yaml selects.
    head = None if recipe_name else params.train.head
    backbone = None if recipe_name else params.train.backbone
    recipe_name = recipe_name or params.train.recipe
    if recipe_name == "auto":
        recipe_name = select_recipe(params, get_source())
    recipe_path = _find_recipe_file(recipe_name)
    recipe_input = load_recipe_input(recipe_path)
    recipe = load_recipe(recipe_path).replace_backbone(backbone)
    recipe = recipe.model_copy(update={"head": head or recipe.head})
    class_count = class_count or len(get_source().classes)

    # Imported after the checks above, because torch is slow to import.
    from pipeline.models.network import Network
    from pipeline.models.summary import build_summary_rows, format_summary, summarize_layers

    input_shape = (recipe_input.size, recipe_input.size, recipe_input.channels)
    network = Network(recipe, input_shape, class_count)
    table = format_summary(build_summary_rows(summarize_layers(network)))
    shape_text = " x ".join(map(str, input_shape))
    return f"{recipe_path.stem}: {shape_text} images, {class_count} classes\n\n{table}"


def _list_recipe_files() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in RECIPES_DIRECTORY.glob("*.yaml")))


def _find_recipe_file(name_or_path: str) -> Path:
    paths_by_name = _list_recipe_files()
    path = paths_by_name.get(name_or_path, Path(name_or_path))
    if not path.is_file():
        suggestion = suggest_choice(name_or_path, paths_by_name)
        raise PipelineError(f"There is no recipe named {name_or_path}; {suggestion}")
    return path


def _read_description(path: Path) -> str:
    try:
        return load_recipe(path).description
    except PipelineError as error:  # One invalid recipe must not hide the others.
        return f"(invalid recipe: {error})"


def _open_data_source(params: Params) -> DataSource:
    """Return `data.source` without scanning or downloading it, so it cannot create streams."""
    from pipeline.data.directory.source import DirectorySource
    from pipeline.data.published_source import PublishedSource

    source_path = Path(params.data.source)
    if source_path.is_dir():
        return DirectorySource(
            list_directory(source_path),
            scan=None,
            label_source=params.data.labels,
            min_labeled_fraction=params.data.min_labeled_fraction,
        )
    return PublishedSource(PublishedManifest(load_descriptor(source_path), {}))
