"""Finding near-duplicates: MinHash signatures, and the clusters that they link."""
