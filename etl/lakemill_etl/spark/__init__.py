"""Running plain functions over Arrow tables on Spark. Nothing imports pyspark until there is work."""
