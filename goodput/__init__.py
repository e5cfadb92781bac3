"""Keep a training job making progress through failures, and account for every second."""
