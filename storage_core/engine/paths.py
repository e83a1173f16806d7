"""Paths into ROW and VARIANT columns, and the layout of shredded variants in Parquet files."""

from storage_core.datafiles.paths import Path, cast_target, resolve, split_path
from storage_core.variant_codec.extraction import Step
from storage_core.variant_codec.shredder import METADATA, TYPED, VALUE, assembled

__all__ = ["METADATA", "TYPED", "VALUE", "Path", "Step", "assembled", "cast_target", "resolve", "split_path"]
