"""The stated limits of a request. Those that size a device buffer are in the table of shapes."""

MAX_BODY_BYTES = 16 << 20
MAX_BODY_BYTES_WITH_IMAGES = 64 << 20
# A parsed value takes up to thirty times its bytes, so the size of a body alone bounds too little.
MAX_BODY_VALUES = 4_000_000
# Of those values, the ones that cost most to parse and to check. Keys and decimals count too.
MAX_BODY_OBJECTS_AND_STRINGS = 400_000
# Of the body itself, a message, or another object with known fields.
MAX_FIELDS = 256
MAX_NESTING = 64

# A client is dropped when it has read nothing of a waiting reply for this long.
STALL_SECONDS = 60.0

MAX_CHOICES = 128
MAX_PROMPTS = 2048
# These three count every prompt once for each of its choices.
MAX_SEQUENCES = 4096
MAX_PROMPT_TOKENS = 8_000_000
# Of prompts and outputs together, top logprobs included.
MAX_LOGPROBS = 4_000_000
# Of all inputs of a pooling request. A reranker's query counts once for each document.
MAX_POOLING_CHARACTERS = 32_000_000

MAX_MESSAGES = 8192
MAX_TOOLS = 512
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

# Prose has about four characters to a token. A text with more than this many for each token of
# the context is refused without the work of tokenizing it.
MAX_CHARACTERS_PER_TOKEN = 32
# /tokenize and /detokenize also take texts that do not fit the context.
MAX_TOKENIZE_CHARACTERS = 2_000_000
MAX_DETOKENIZE_TOKENS = 1_000_000
