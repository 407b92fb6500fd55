name: EleutherAI/gpt-neo-2.7B
