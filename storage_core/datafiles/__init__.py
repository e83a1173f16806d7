"""Reading and writing data files in Parquet, ORC, Avro and CSV, whichever schema they were written with."""
