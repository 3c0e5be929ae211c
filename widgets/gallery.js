// The view of `Gallery` in gallery.py: shows PNG images, and sends the kernel the position of a click on one.

function render({ model, el }) {
  el.classList.add("ttcov-gallery");

  function createImage(index) {
    const image = document.createElement("img");
    image.draggable = false;
    image.addEventListener("click", (event) => {
      const box = image.getBoundingClientRect();
      const x = (event.clientX - box.left) / box.width;
      const y = (box.bottom - event.clientY) / box.height;
      model.send({ index, x, y });
    });
    return image;
  }

  function revokeImageUrls() {
    for (const image of el.children) URL.revokeObjectURL(image.src);
  }

  // The elements are reused, so that each keeps its size and its old image until the new one is decoded.
  function updateImages() {
    const images = model.get("images");
    revokeImageUrls();
    while (el.children.length > images.length) el.lastChild.remove();
    images.forEach((bytes, index) => {
      const image = el.children[index] ?? el.appendChild(createImage(index));
      image.src = URL.createObjectURL(new Blob([bytes], { type: "image/png" }));
    });
  }

  model.on("change:images", updateImages);
  updateImages();
  return revokeImageUrls;
}

export default { render };
