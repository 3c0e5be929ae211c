// The view of `Gallery` in gallery.py: shows PNG images, each with a button that downloads it at print resolution.
// It sends the kernel the coordinates of a click on an image.

function render({ model, el }) {
  el.classList.add("ttcov-gallery");
  let isSaving = false; // Each view of the model receives the file, and only the one that asked downloads it.

  function createPicture(index) {
    const image = document.createElement("img");
    image.draggable = false;
    image.addEventListener("click", (event) => {
      const box = image.getBoundingClientRect();
      const x = (event.clientX - box.left) / box.width;
      const y = (box.bottom - event.clientY) / box.height;
      model.send({ index, x, y });
    });
    const button = document.createElement("button");
    button.textContent = "Save";
    button.title = "Download this picture at 300 dpi";
    button.addEventListener("click", () => {
      isSaving = true;
      model.send({ index });
    });
    const picture = document.createElement("div");
    picture.append(image, button);
    return picture;
  }

  function downloadPicture({ name }, [bytes]) {
    if (!isSaving) return;
    isSaving = false;
    const link = document.createElement("a");
    link.download = name;
    link.href = URL.createObjectURL(new Blob([bytes], { type: "image/png" }));
    link.click();
    URL.revokeObjectURL(link.href);
  }

  function revokeImageUrls() {
    for (const picture of el.children) URL.revokeObjectURL(picture.firstChild.src);
  }

  // The elements are reused, so that each keeps its size and its old image until the new one is decoded.
  function updateImages() {
    const images = model.get("images");
    revokeImageUrls();
    while (el.children.length > images.length) el.lastChild.remove();
    images.forEach((bytes, index) => {
      const picture = el.children[index] ?? el.appendChild(createPicture(index));
      picture.firstChild.src = URL.createObjectURL(new Blob([bytes], { type: "image/png" }));
    });
  }

  model.on("change:images", updateImages);
  model.on("msg:custom", downloadPicture);
  updateImages();
  return revokeImageUrls;
}

export default { render };
