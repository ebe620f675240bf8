"""Format detection from a file's first bytes."""

import struct

from rotex_cli.errors import UnreadableImageError

HEADER_BYTES = 4096
NOT_AN_IMAGE = "not an image in a format that rotex reads; convert it to PNG, JPEG or TIFF"
MAGIC_NUMBERS = {
    "JPEG": (b"\xff\xd8\xff",),
    "PNG": (b"\x89PNG",),
    "TIFF": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "GIF": (b"GIF8",),
    "BMP": (b"BM",),
    "WEBP": (b"RIFF",),
    "PFM": (b"PF\n", b"PF\r", b"PF "),  # three bands; Pillow reads the one-band "Pf"
    "PPM": (b"P",),
    "SUN": (b"\x59\xa6\x6a\x95",),
    "JPEG2000": (b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  "),
    "JXL": (b"\xff\x0a", b"\0\0\0\x0cJXL "),
    "EXR": (b"\x76\x2f\x31\x01",),
    "HDR": (b"#?",),
    "DDS": (b"DDS ",),
    "DM": (b"\0\0\0\3", b"\0\0\0\4"),
    # Olympus, Panasonic, Fujifilm, Minolta and old Canon. Most other RAW files are TIFFs.
    "RAW": (b"IIRO", b"IIRS", b"MMOR", b"IIU\0", b"FUJIFILM", b"\0MRM", b"II\x1a\0\0\0HEAP"),
}
# XML, with or without a byte order mark; or gzip.
SVG_PREFIXES = b"<", b"\xef\xbb\xbf", b"\xff\xfe<", b"\xfe\xff\0<", b"\x1f\x8b"
HEIC_BRANDS = b"heic", b"heix", b"hevc", b"heim", b"heis"
MRC_HEADER_BYTES = 1024
MRC_SAMPLE_BYTES = {0: 1, 1: 2, 2: 4, 3: 4, 4: 8, 6: 2, 12: 2, 16: 3, 101: 0.5}  # by mode


def detect_mrc_byte_order(header: bytes, file_size: int) -> str | None:
    """Return "<" or ">" for an MRC header, otherwise None.

    Files older than MRC2000 lack the "MAP " stamp, and are recognized by their exact size.
    """
    for byte_order in "<>" if len(header) >= MRC_HEADER_BYTES else "":
        width, height, depth, mode = struct.unpack_from(f"{byte_order}4I", header)
        if mode in MRC_SAMPLE_BYTES and 0 < min(width, height) <= max(width, height, depth) < 2**24:
            (extension_bytes,) = struct.unpack_from(f"{byte_order}I", header, 92)
            data_bytes = width * height * depth * MRC_SAMPLE_BYTES[mode]
            expected_size = MRC_HEADER_BYTES + extension_bytes + data_bytes
            if header[208:211] == b"MAP" or file_size == expected_size:
                return byte_order
    return None


def _is_tga(header: bytes) -> bool:
    """TGA has no magic number, so test that the header's fields are consistent."""
    if len(header) < 18:
        return False
    has_palette, image_type, width, height, bits = struct.unpack_from("<xBB9xHHB", header)
    image_types = {0: (2, 3, 10, 11), 1: (1, 2, 9, 10)}.get(has_palette, ())
    return image_type in image_types and bits in (1, 8, 15, 16, 24, 32) and width * height > 0


def detect_format(header: bytes, file_size: int) -> str:
    """Return the format's name, or raise `UnreadableImageError`."""
    # These two start with arbitrary integers, which may equal a short magic number.
    if detect_mrc_byte_order(header, file_size):
        return "MRC"
    if _is_tga(header):
        return "TGA"
    if header[4:8] == b"ftyp":
        if header[8:12] == b"crx ":  # Canon CR3
            return "RAW"
        return "HEIF" if any(brand in header[8:32] for brand in HEIC_BRANDS) else "AVIF"
    for format_name, prefixes in MAGIC_NUMBERS.items():
        if header.startswith(prefixes):
            return format_name
    if header.lstrip().startswith(SVG_PREFIXES):
        return "SVG"
    raise UnreadableImageError(NOT_AN_IMAGE if header else "the file is empty")
