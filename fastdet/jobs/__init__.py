"""Detection over many files or feeds, in one process or shared among workers."""
