"""Starting the ranks of a job, and hearing back from them."""
