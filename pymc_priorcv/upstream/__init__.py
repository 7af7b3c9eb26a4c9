"""Every use of another library's private names, one module per library. tests/test_upstream.py checks each."""
