"""How a trained model wants an image cut and resized. The modes are those of timm's `pretrained_cfg`."""

from dataclasses import dataclass

from PIL import Image

from zoo.data.augment import centre_share


@dataclass(frozen=True)
class Framing:
    """`center` fills the frame, `border` fits the image inside it and `squash` stretches. `share` of that is kept."""

    height: int
    width: int
    share: float
    interpolation: str = "bilinear"
    mode: str = "center"

    @classmethod
    def of_training(cls, size: int) -> "Framing":
        return cls(size, size, centre_share(size))

    def apply(self, image: Image.Image, mean: tuple[float, ...]) -> Image.Image:
        width, height = float(image.width), float(image.height)
        if self.mode != "squash":
            fit, aspect = max if self.mode == "border" else min, self.width / self.height
            width, height = fit(width, height * aspect), fit(height, width / aspect)
        width, height = width * self.share, height * self.share
        seen = min(width, image.width), min(height, image.height)
        left, top = (image.width - seen[0]) / 2, (image.height - seen[1]) / 2
        size = max(1, round(self.width * seen[0] / width)), max(1, round(self.height * seen[1] / height))
        box = left, top, left + seen[0], top + seen[1]
        image = image.resize(size, Image.Resampling[self.interpolation.upper()], box=box)
        if size == (self.width, self.height):
            return image
        fill = tuple(min(255, max(0, round(255 * value))) if self.mode == "border" else 0 for value in mean)
        frame = Image.new(image.mode, (self.width, self.height), fill)
        frame.paste(image, ((self.width - size[0]) // 2, (self.height - size[1]) // 2))
        return frame
