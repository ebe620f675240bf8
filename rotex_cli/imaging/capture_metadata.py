"""The metadata that records how an image was captured, and that an export often removes."""

from PIL import ExifTags, Image

from rotex_cli.imaging.formats import pillow

EXIF_FORMATS = {"JPEG", "TIFF", "PNG", "WEBP", "AVIF", "HEIF"}
CAPTURE_TAG_NAMES = "Make", "Model", "DateTime", "Artist", "Copyright", "ExifOffset", "GPSInfo"


def count_capture_tags(path: str, format_name: str) -> int:
    """Return how many of `CAPTURE_TAG_NAMES` the file's EXIF block has; 0 if it is unreadable."""
    if format_name not in EXIF_FORMATS:
        return 0
    try:
        with open(path, "rb") as file, pillow.override_pillow_limits():
            exif = Image.Image.getexif(pillow.open_with_plugin(file, format_name))
            return sum(ExifTags.Base[name] in exif for name in CAPTURE_TAG_NAMES)
    except Exception:  # the EXIF parser raises many types
        return 0
