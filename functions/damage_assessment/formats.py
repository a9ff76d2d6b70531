"""What a file is, by its first bytes or, failing that, its name."""

import posixpath
import re

HEAD_BYTES = 512
PHOTO_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".heic", ".heif", ".hif")
_HEIF_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}
_UNREAD_PICTURES = {
    "camera raw": rb"II\*\x00.{4}CR|.{4}ftypcrx |FUJIFILMCCD-RAW|IIR[OS]\x08|IIU\x00|FOVb|\x00MRM",
    "TIFF or camera raw": rb"II[*+]\x00|MM\x00[*+]",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\x00{3}",
    "AVIF": rb".{4}ftypavi[fs]",
    "JPEG XL": rb"\xff\x0a|\x00{3}\x0cJXL ",
    "JPEG 2000": rb"\x00{3}\x0cjP  |\xff\x4f\xff\x51",
    "JPEG XR": rb"II\xbc",
    "Photoshop": rb"8BPS\x00",
}
_UNREAD_SUFFIXES = re.compile(
    r"\.(3fr|arw|avif|bmp|cr[23w]|dcr|dib|dng|emf|erf|exr|gif|gpr|hdr|ico|iiq|j2k|jp[2fx]|jx[lr]|kdc"
    r"|mos|mpo|mrw|nef|nrw|orf|p[bgnp]m|pcx|pef|psd|qoi|ra[fw]|rw[2l]|sr[2fw]|svgz?|tga|tiff?|wdp"
    r"|wmf|x3f|xcf)"
)
_ARCHIVES = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ\x00",
    "lzma": rb"\x5d\x00\x00",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
    "7z": rb"7z\xbc\xaf\x27\x1c",
    "rar": rb"Rar!\x1a\x07",
    "cab": rb"MSCF\x00",
    "tar": rb"(?!PK\x03\x04).{257}ustar",
}
_ZIP_AS_TEXT = rb"(\xff\xfe|\xfe\xff)?\x00?P\x00K\x00\x03|(\"|b')?PK\\(u00|x)03"


def photo_format(head: bytes) -> str | None:
    """Pillow's name for the format that these first 12 bytes announce."""
    if head.startswith(b"\xff\xd8\xff"):
        return "JPEG"
    if head.startswith(b"\x89PNG"):
        return "PNG"
    if head.startswith(b"RIFF") and head[8:12] == b"WEBP":
        return "WEBP"
    return "HEIF" if head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS else None


def unread_picture_format(head: bytes, name: str = "") -> str | None:
    suffix = posixpath.splitext(name.lower())[1]
    by_name = suffix[1:].upper() if _UNREAD_SUFFIXES.fullmatch(suffix) else None
    return _announced(head, _UNREAD_PICTURES) or by_name


def archive_format(head: bytes) -> str | None:
    """An archive or compressed file that is not a zip."""
    return _announced(head, _ARCHIVES)


def is_zip_as_text(head: bytes) -> bool:
    """Whether a zip's first bytes have been written out again in UTF-16, or escaped as in JSON."""
    return bool(re.match(_ZIP_AS_TEXT, head))


def _announced(head: bytes, signatures: dict[str, bytes]) -> str | None:
    return next((name for name, start in signatures.items() if re.match(start, head, re.S)), None)
