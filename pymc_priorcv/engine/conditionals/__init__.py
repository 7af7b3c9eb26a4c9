"""What is integrated out at a point, and what is then known of each test."""
