"""Reads rows from CSV, JSON, Parquet and workbooks."""
