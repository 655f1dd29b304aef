"""The pipeline's four Iceberg tables. Executors write Parquet files, and the driver commits them."""
