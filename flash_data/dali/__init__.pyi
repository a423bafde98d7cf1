from .images import Images as Images
from .pipeline import Pipeline as Pipeline
